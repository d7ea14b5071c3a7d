// A partition's derived constants, so that the programs of all its shapes share them and their packings.
// It keeps none alive: one that depends on a shape dies with its programs, and one that every program uses
// lasts as long as any of them.
#pragma once

#include <unordered_map>

#include "mil/constant.h"

namespace coreml_ep::mil {

// Safe to use from several threads.
class ConstantTable {
 public:
  ConstantRef find(const Key& key);
  // Constant::deferred, remembered under `key`, which must determine the content.
  ConstantRef defer(const Key& key, size_t size, Constant::Recipe recipe, int depth = 1);
  // Constant::copy_of, unless an earlier copy has the same bytes.
  ConstantRef copy_of(const void* data, size_t size);

 private:
  // The id outlasts the constant. One that is made again gets it back, so what was derived from it is found.
  struct Entry {
    uint64_t id;
    std::weak_ptr<Constant> constant;
  };

  uint64_t id_for(const Key& key);
  void sweep_if_full();

  Mutex mutex_;
  std::unordered_map<Key, Entry, Key::Hash> derived_;
  std::unordered_multimap<uint64_t, std::weak_ptr<Constant>> copies_;  // by the hash of their bytes
  std::vector<ConstantRef> small_;  // kept until the next sweep: programs use these up without holding them
  size_t sweep_at_ = 4096;
};

}  // namespace coreml_ep::mil
