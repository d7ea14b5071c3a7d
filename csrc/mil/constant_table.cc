#include "mil/constant_table.h"

#include <cstring>
#include <unordered_set>

namespace coreml_ep::mil {

ConstantRef ConstantTable::find(const Key& key) {
  const std::scoped_lock lock(mutex_);
  const auto found = derived_.find(key);
  return found == derived_.end() ? nullptr : found->second.constant.lock();
}

uint64_t ConstantTable::id_for(const Key& key) {
  const std::scoped_lock lock(mutex_);
  const auto found = derived_.find(key);
  return found == derived_.end() ? Constant::new_id() : found->second.id;
}

ConstantRef ConstantTable::defer(const Key& key, size_t size, Constant::Recipe recipe, int depth) {
  const uint64_t id = id_for(key);
  ConstantRef constant = Constant::deferred(id, size, std::move(recipe), depth);
  const std::scoped_lock lock(mutex_);
  sweep_if_full();
  if (constant->small_data()) small_.push_back(constant);
  derived_.insert_or_assign(key, Entry{id, constant});
  return constant;
}

ConstantRef ConstantTable::copy_of(const void* data, size_t size) {
  const uint64_t hash = table_hash(hash_bytes(data, size));
  std::vector<ConstantRef> candidates;  // compared without the lock, since their bytes may need unpacking
  {
    const std::scoped_lock lock(mutex_);
    for (auto [it, end] = copies_.equal_range(hash); it != end; ++it) candidates.push_back(it->second.lock());
  }
  for (const ConstantRef& known : candidates) {
    if (known && known->size() == size && std::memcmp(known->bytes().get(), data, size) == 0) return known;
  }
  ConstantRef constant = Constant::copy_of(data, size);
  const std::scoped_lock lock(mutex_);
  sweep_if_full();
  copies_.emplace(hash, constant);
  return constant;
}

// Keeps the entries of live constants, and of whatever they were derived from.
void ConstantTable::sweep_if_full() {
  if (derived_.size() + copies_.size() < sweep_at_) return;
  small_.clear();
  std::erase_if(copies_, [](const auto& entry) { return entry.second.expired(); });

  std::vector<const decltype(derived_)::value_type*> entries;
  for (const auto& entry : derived_) entries.push_back(&entry);
  // A constant's id is above those of its sources.
  std::ranges::sort(entries, std::greater(), [](const auto* entry) { return entry->second.id; });
  std::unordered_set<uint64_t> kept;
  for (const auto* each : entries) {
    const auto& [key, entry] = *each;
    if (entry.constant.expired() && !kept.contains(entry.id)) continue;
    kept.insert(entry.id);
    kept.insert(key.constant_ids().begin(), key.constant_ids().end());
  }
  std::erase_if(derived_, [&](const auto& entry) { return !kept.contains(entry.second.id); });
  sweep_at_ = 2 * (derived_.size() + copies_.size()) + 4096;
}

}  // namespace coreml_ep::mil
