// A run enters the host's pool once. The first thread to arrive leads it, and the others wait for its
// jobs until it ends. The leader never waits for a thread that has not started on a job, so a busy pool
// makes a run slower and never blocks it.
#include "cpu/machine/threads.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <thread>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include "cpu/machine/team.h"
#include "mil/constant.h"

namespace coreml_ep::cpu {
namespace {

constexpr int kMaxThreads = 64;
constexpr int64_t kCostWorthSharing = 16384;  // about 1 µs of vector work in cache
constexpr int kPiecesPerThread = 4;

// Spins briefly, then lets other threads have the core between checks.
template <class Condition>
void wait_until(const Condition& condition) {
  for (int spins = 0; !condition();) {
    if (spins == 256) {
      std::this_thread::yield();
      continue;
    }
    ++spins;
#if defined(__x86_64__)
    _mm_pause();
#else
    asm volatile("yield");
#endif
  }
}

}  // namespace

class Team {
 public:
  explicit Team(int expected) : expected_(expected) {}

  int arrive() { return arrived_++; }
  int count() const { return std::max(expected_, members()); }
  int members() const { return helpers_.load(std::memory_order_relaxed) + 1; }

  void run(int64_t tasks, void (*task)(const void*, int64_t), const void* data) {
    task_ = task;
    data_ = data;
    share_count_ = count();
    for (int i = 0; i < share_count_; ++i) {
      shares_[i].next.store(tasks * i / share_count_, std::memory_order_relaxed);
      shares_[i].end = tasks * (i + 1) / share_count_;
    }
    ++job_;
    work(0);
    ++job_;
    wait_until([&] { return working_ == 0; });
    if (failed_.load(std::memory_order_relaxed)) std::rethrow_exception(failure_);
  }

  void help(Cancellation& cancellation) {
    if (job_ == kRunEnded) return;
    const int place = ++helpers_;
    for (uint64_t job = 0, done = 0;; done = job) {
      wait_until([&] {
        job = job_;
        if (job != done && job % 2 == 1) return true;
        cancellation.poll();
        return false;
      });
      if (job == kRunEnded) return;
      ++working_;
      if (job_ == job) work(place);
      --working_;
    }
  }

  void end_run() { job_ = kRunEnded; }

 private:
  static constexpr uint64_t kRunEnded = UINT64_MAX;

  struct alignas(64) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };

  void work(int place) {
    try {
      for (int i = 0; i < share_count_; ++i) {
        Share& share = shares_[(place + i) % share_count_];
        while (share.next.load(std::memory_order_relaxed) < share.end) {
          const int64_t index = share.next.fetch_add(1, std::memory_order_relaxed);
          if (index < share.end) task_(data_, index);
        }
      }
    } catch (...) {
      if (!failed_.exchange(true)) failure_ = std::current_exception();
    }
  }

  alignas(64) std::atomic<uint64_t> job_ = 0;  // odd while a job is open
  void (*task_)(const void*, int64_t) = nullptr;
  const void* data_ = nullptr;
  int share_count_ = 0;
  alignas(64) std::atomic<int> working_ = 0;
  alignas(64) std::atomic<int> arrived_ = 0, helpers_ = 0;
  const int expected_;
  std::atomic<bool> failed_ = false;
  std::exception_ptr failure_;
  Share shares_[kMaxThreads];
};

int Threads::count() const { return team_ ? team_->count() : 1; }

void Threads::dispatch(int64_t tasks, void (*task)(const void*, int64_t), const void* data) const {
  if (tasks > 1 && count() > 1) return team_->run(tasks, task, data);
  for (int64_t i = 0; i < tasks; ++i) task(data, i);
}

int64_t Threads::pieces(int64_t size, int64_t item_cost) const {
  const int64_t threads = count();
  if (threads == 1) return 1;
  const int64_t n = std::min({size, size * item_cost / kCostWorthSharing, threads * kPiecesPerThread});
  return n > threads ? n - n % threads : n;
}

void with_threads(const HostPool& pool, Denormals denormals, Cancellation& cancellation,
                  void (*body)(void*, const Threads&), void* data) {
  if (!pool.run) {
    const DenormalScope mode(denormals);
    return body(data, Threads());
  }
  // The pool does not tell its size, and its threads take a moment to wake: expect as many as last time.
  static thread_local int expected = 2;
  struct Run {
    Team team;
    Denormals denormals;
    Cancellation& cancellation;
    void (*body)(void*, const Threads&);
    void* data;
    std::exception_ptr failure;
  } run{Team(expected), denormals, cancellation, body, data, nullptr};
  const auto join = [](void* shared, size_t) {
    Run& run = *static_cast<Run*>(shared);
    const DenormalScope mode(run.denormals);
    if (run.team.arrive() > 0) return run.team.help(run.cancellation);
    try {
      run.body(run.data, Threads(&run.team));
    } catch (...) {
      run.failure = std::current_exception();
    }
    run.team.end_run();
  };
  static const int max_threads =
      std::clamp<int>(static_cast<int>(std::thread::hardware_concurrency()), 1, kMaxThreads);
  pool.run(pool.context, join, max_threads, &run);
  expected = run.team.members();
  if (run.failure) std::rethrow_exception(run.failure);
}

std::byte* thread_scratch(size_t bytes, int slot) {
  struct Slot {
    std::shared_ptr<std::byte> memory;
    size_t size = 0;
  };
  static thread_local Slot slots[4];
  Slot& scratch = slots[slot];
  if (bytes > scratch.size) scratch = {mil::allocate(bytes + bytes / 4), bytes + bytes / 4};
  return scratch.memory.get();
}

}  // namespace coreml_ep::cpu
