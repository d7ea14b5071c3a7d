// The random numbers that enter a program as hidden inputs.
// They are drawn here, once for each run, so that every back end sees the same ones.
#pragma once

#include <atomic>

#include "mil/program.h"

namespace coreml_ep::runtime {

// One per partition. With a seed, the n-th run of every session draws the same numbers.
class NoiseSource {
 public:
  NoiseSource();

  uint64_t next_run() { return runs_.fetch_add(1, std::memory_order_relaxed); }
  // `port` tells the inputs of one program apart.
  void draw(const mil::Noise& noise, uint64_t run, size_t port, std::span<float> out) const;

 private:
  uint64_t entropy_;
  std::atomic<uint64_t> runs_ = 0;
};

}  // namespace coreml_ep::runtime
