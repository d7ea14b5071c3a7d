#include "mil/allocate.h"

#include <sys/mman.h>
#include <unistd.h>

#include <new>
#include <utility>

#include "mil/mutex.h"
#include "mil/types.h"

namespace coreml_ep::mil {
namespace {

constexpr size_t kAlignment = 64;
// The smallest blocks that get pages of their own. Side by side they cost no system call, so they start
// lower.
constexpr size_t kMappedAlone = 256 << 10, kMappedSideBySide = 32 << 10;
constexpr int64_t kHugePage = 2 << 20, kRegion = 64 << 20;

std::byte* map_pages(size_t size) {
  void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  madvise(pages, size, MADV_HUGEPAGE);
#endif
  return static_cast<std::byte*>(pages);
}

// The next whole pages of a shared region. Each block is unmapped on its own, so none keeps another's memory.
std::byte* take_pages(size_t size) {
  static Mutex mutex;
  static std::byte *next = nullptr, *end = nullptr;
  const int64_t bytes = round_up(size, getpagesize());
  const std::scoped_lock lock(mutex);
  if (end - next < bytes) {
    const int64_t region_bytes = round_up(std::max(bytes, kRegion), kHugePage);
    std::byte* region = map_pages(region_bytes);
    if (next != end) munmap(next, end - next);
    next = region;
    end = region + region_bytes;
  }
  return std::exchange(next, next + bytes);
}

}  // namespace

std::shared_ptr<std::byte> allocate(size_t size, Placement placement) {
  size += kAlignment;
  const bool alone = placement == Placement::alone;
  if (size < (alone ? kMappedAlone : kMappedSideBySide)) {
    return {static_cast<std::byte*>(::operator new(size, std::align_val_t{kAlignment})),
            [](std::byte* data) { ::operator delete(data, std::align_val_t{kAlignment}); }};
  }
  return {alone ? map_pages(size) : take_pages(size), [size](std::byte* data) { munmap(data, size); }};
}

}  // namespace coreml_ep::mil
