// The library's only kind of lock. fork() waits until no other thread holds one, so a child inherits neither
// a held lock nor what it guards half changed.
#pragma once

#include <mutex>

namespace coreml_ep::mil {

// Never wait for Python's GIL while holding one: os.fork() keeps the GIL while it waits.
class Mutex {
 public:
  void lock();
  void unlock();

 private:
  std::mutex mutex_;
};

}  // namespace coreml_ep::mil
