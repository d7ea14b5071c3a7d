// How a run learns, between its steps, that it should stop.
#pragma once

#include <atomic>

#include "mil/error.h"

namespace coreml_ep::cpu {

class Cancellation {
 public:
  // `terminate` is the host's flag, which another thread may set. `interrupted` asks the host about Ctrl-C:
  // any thread may call it, but only the one that handles signals gets an answer. Either may be null.
  Cancellation(const bool* terminate, bool (*interrupted)()) : terminate_(terminate), ask_(interrupted) {}

  // It may read a clock, so it is not for every small step.
  void poll() {
    if (ask_ && ask_()) interrupted_.store(true, std::memory_order_relaxed);
  }

  void check() const {
    // The words are ONNX Runtime's own, which callers match.
    if (terminate_ != nullptr && __atomic_load_n(terminate_, __ATOMIC_RELAXED))
      mil::fail("Exiting due to terminate flag being set to true.");
    if (interrupted_.load(std::memory_order_relaxed)) mil::fail("The run was interrupted by a signal.");
  }

 private:
  const bool* terminate_;
  bool (*ask_)();
  std::atomic<bool> interrupted_ = false;
};

}  // namespace coreml_ep::cpu
