#include "mil/mutex.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <thread>

namespace coreml_ep::mil {
namespace {

// Two counters stand in for a reader-writer lock, which a child could not unlock: its thread has a new id.
std::atomic<int> holders = 0;  // threads that hold a Mutex or wait for one
std::atomic<int> forks = 0;    // threads inside fork()
thread_local int held = 0;

void nap() { std::this_thread::sleep_for(std::chrono::microseconds(100)); }

void become_holder() {
  for (++holders; forks > 0; ++holders) {
    --holders;
    while (forks > 0) nap();
  }
}

void before_fork() {
  ++forks;
  while (holders > 0) nap();
}

void after_fork_in_parent() { --forks; }

void after_fork_in_child() {
  forks = 0;
  holders = 0;  // another thread may have been counted for a moment, on its way to seeing the fork
}

[[maybe_unused]] const int kRegistered =
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);

}  // namespace

void Mutex::lock() {
  if (held++ == 0) become_holder();
  mutex_.lock();
}

void Mutex::unlock() {
  mutex_.unlock();
  if (--held == 0) --holders;
}

}  // namespace coreml_ep::mil
