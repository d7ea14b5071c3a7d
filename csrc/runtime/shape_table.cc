#include "runtime/shape_table.h"

namespace coreml_ep::runtime {
namespace {

// Enough for the lengths that text commonly has.
constexpr size_t kMaxShapes = 256;
// A plan owns no arena, but it does own masks and tables that grow with its shapes. So fewer are kept once
// they add this much to the weights.
constexpr int64_t kMaxAddedBytes = int64_t{128} << 20;
constexpr size_t kMinShapes = 4;
constexpr size_t kBytesPerOp = 256;

}  // namespace

Footprint::Footprint(const mil::Program& program) : own_bytes(program.ops.size() * kBytesPerOp) {
  const auto add = [&](mil::Value value) {
    if (value && value.constant() && !value.constant()->small_data())
      constants.emplace_back(value.constant()->id(), value.constant()->size());
  };
  for (const mil::Op* op : program.ops) std::ranges::for_each(op->inputs, add);
  for (const mil::Port& port : program.outputs) add(port.value);
}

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

void ShapeTable::count(const Footprint& footprint, int change) {
  bytes_ += change * static_cast<int64_t>(footprint.own_bytes);
  for (const auto& [id, size] : footprint.constants) {
    const int before = holders_[id], after = holders_[id] += change;
    if (before == 0 || after == 0) bytes_ += change * static_cast<int64_t>(size);
    if (after == 0) holders_.erase(id);
  }
}

std::vector<ShapeTable::Entry> ShapeTable::insert(const Entry& entry) {
  std::vector<Entry> dropped;
  const std::scoped_lock lock(mutex_);
  recent_.push_front(entry);
  by_key_.emplace(entry->key, recent_.begin());
  count(entry->footprint, 1);
  if (recent_.size() == 1) first_bytes_ = bytes_;
  while (recent_.size() > (bytes_ - first_bytes_ > kMaxAddedBytes ? kMinShapes : kMaxShapes)) {
    dropped.push_back(recent_.back());
    by_key_.erase(recent_.back()->key);
    count(recent_.back()->footprint, -1);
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
