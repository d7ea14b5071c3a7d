// How steps share work among the host's threads. The back end starts none of its own.
#pragma once

#include <cstddef>
#include <cstdint>

namespace coreml_ep::cpu {

// The host's pool, shaped like ONNX Runtime's KernelContext_ParallelFor. Without one, all is serial.
struct HostPool {
  void* context = nullptr;
  void (*run)(void* context, void (*task)(void* data, size_t index), size_t count, void* data) = nullptr;
};

class Team;

class Threads {
 public:
  Threads() = default;  // the calling thread alone
  explicit Threads(Team* team) : team_(team) {}

  int count() const;  // how many threads are likely to take part

  // Calls task(i) for each i below `tasks`. Each thread starts on its own contiguous share, so that equal
  // splits meet warm caches, and then takes from the others. Handing out costs under 1 µs. An exception
  // reaches the caller. Calls do not nest.
  template <class Task>
  void for_each(int64_t tasks, const Task& task) const {
    dispatch(tasks, [](const void* data, int64_t i) { (*static_cast<const Task*>(data))(i); }, &task);
  }

  // Calls task(begin, end) over pieces of [0, size), where one item costs about `item_cost` float additions
  // in cache. Work too small to share stays on this thread.
  template <class Task>
  void for_ranges(int64_t size, int64_t item_cost, const Task& task) const {
    const int64_t n = pieces(size, item_cost);
    if (n <= 1) return task(int64_t{0}, size);
    for_each(n, [&](int64_t i) { task(size * i / n, size * (i + 1) / n); });
  }

 private:
  void dispatch(int64_t tasks, void (*task)(const void*, int64_t), const void* data) const;
  int64_t pieces(int64_t size, int64_t item_cost) const;

  Team* team_ = nullptr;
};

// The calling thread's working memory for one task: aligned to 64 bytes, and valid until the next call with
// the same slot (0 to 3). It is kept between runs, so it suits tiles and not whole tensors.
std::byte* thread_scratch(size_t bytes, int slot = 0);

}  // namespace coreml_ep::cpu
