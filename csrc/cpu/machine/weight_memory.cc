// Packed weights are read from end to end on every run, so their addresses are translated far more often than
// a small page's entry stays cached. Laying them side by side lets huge pages cover them all.
#include <sys/mman.h>
#include <unistd.h>

#include <utility>

#include "cpu/steps/matmul/gemm.h"
#include "mil/mutex.h"

namespace coreml_ep::cpu {
namespace {

constexpr int64_t kHugePage = 2 << 20, kRegion = 64 << 20, kWorthPages = 32 << 10;
constexpr int64_t kSlack = 64;  // that vector loads may read

// Hands out whole small pages. Each piece is unmapped on its own, so none keeps another's memory.
std::byte* take_pages(int64_t bytes) {
  static mil::Mutex mutex;
  static std::byte *next = nullptr, *end = nullptr;
  const std::scoped_lock lock(mutex);
  if (end - next < bytes) {
    const int64_t size = mil::round_up(std::max(bytes, kRegion), kHugePage);
    void* region = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (region == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
    madvise(region, size, MADV_HUGEPAGE);
#endif
    if (next != end) munmap(next, end - next);
    next = static_cast<std::byte*>(region);
    end = next + size;
  }
  return std::exchange(next, next + bytes);
}

}  // namespace

std::shared_ptr<float> allocate_weight(int64_t count) {
  const int64_t bytes = count * static_cast<int64_t>(sizeof(float));
  if (bytes < kWorthPages) {
    const auto memory = mil::allocate(bytes);
    return {memory, reinterpret_cast<float*>(memory.get())};
  }
  const int64_t size = mil::round_up(bytes + kSlack, getpagesize());
  return {reinterpret_cast<float*>(take_pages(size)), [size](float* data) { munmap(data, size); }};
}

}  // namespace coreml_ep::cpu
