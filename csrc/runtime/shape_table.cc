#include "runtime/shape_table.h"

namespace coreml_ep::runtime {
namespace {

// Enough for the lengths that text commonly has.
constexpr size_t kMaxShapes = 256;
// A plan owns no arena, but it does own masks and tables that grow with its activations. So fewer are kept
// once their arenas would add up to this much.
constexpr size_t kMaxMemoryBytes = size_t{512} << 20;
constexpr size_t kMinShapes = 16;

}  // namespace

void RunCounter::add(double seconds, bool accelerated) {
  const std::scoped_lock lock(mutex_);
  counts_.fastest_seconds = counts_.runs++ == 0 ? seconds : std::min(counts_.fastest_seconds, seconds);
  counts_.accelerated_runs += accelerated;
  counts_.seconds += seconds;
}

RunCounts RunCounter::read() const {
  const std::scoped_lock lock(mutex_);
  return counts_;
}

ShapeTable::Entry ShapeTable::find(std::string_view key) {
  const std::scoped_lock lock(mutex_);
  const auto found = by_key_.find(key);
  if (found == by_key_.end()) return nullptr;
  recent_.splice(recent_.begin(), recent_, found->second);
  return recent_.front();
}

std::vector<ShapeTable::Entry> ShapeTable::insert(const Entry& entry) {
  std::vector<Entry> dropped;
  const std::scoped_lock lock(mutex_);
  recent_.push_front(entry);
  by_key_.emplace(entry->key, recent_.begin());
  memory_bytes_ += entry->memory_bytes;
  while (recent_.size() > (memory_bytes_ > kMaxMemoryBytes ? kMinShapes : kMaxShapes)) {
    dropped.push_back(recent_.back());
    by_key_.erase(recent_.back()->key);
    memory_bytes_ -= recent_.back()->memory_bytes;
    recent_.pop_back();
    ++evicted_;
  }
  return dropped;
}

std::vector<ShapeTable::Entry> ShapeTable::entries() const {
  const std::scoped_lock lock(mutex_);
  return {recent_.begin(), recent_.end()};
}

}  // namespace coreml_ep::runtime
