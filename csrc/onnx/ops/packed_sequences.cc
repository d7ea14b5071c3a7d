#include "onnx/ops/packed_sequences.h"

#include "mil/ops/bounds.h"
#include "mil/ops/reduction.h"
#include "mil/ops/tensor.h"
#include "onnx/ops/operand_shapes.h"

namespace coreml_ep::onnx {
namespace {

// The same offsets, but computed from each check so that none is pruned.
Value checked(Value offsets, int64_t tokens) {
  if (offsets.rank() != 1 || offsets.count() < 2)
    fail("the offsets of the sequences must be a vector of 2 or more, but are ", offsets.shape());
  const int64_t count = offsets.count() - 1;
  const Value all = mil::check_bounds(mil::cast(offsets, DType::int64), tokens, "sequence offset");
  const Value starts = slice(all, 0, 0, count), ends = slice(all, 0, 1, count + 1);
  const Value first = mil::check_bounds(slice(all, 0, 0, 1), 0, "first sequence offset");
  const Value lengths = mil::check_bounds(ends - starts, tokens, "sequence length");
  const Value unused = mil::check_bounds(static_cast<double>(tokens) - slice(all, 0, count, count + 1), 0,
                                         "count of tokens after the last sequence");
  return mil::cast(mil::concat({first, starts + lengths + unused}, 0), DType::int32);
}

}  // namespace

PackedSequences::PackedSequences(Value offsets, int64_t tokens)
    : offsets_(checked(offsets, tokens)), tokens_(tokens) {}

Value PackedSequences::starts() const { return slice(offsets_, 0, 0, count()); }
Value PackedSequences::ends() const { return slice(offsets_, 0, 1, count() + 1); }

Value PackedSequences::owners() const {
  const Value is_past = mil::greater_equal(unsqueeze(arange(offsets_.builder(), tokens_), 1), ends());
  return mil::reduce_sum(mil::cast(is_past, DType::int32), {1}, /*keep_dims=*/false);
}

Value PackedSequences::first_rows(Value x, Value wanted, int64_t capacity) const {
  expect_shape(wanted, {count()}, "capture_count");
  const Value places = arange(x.builder(), capacity);
  const Value is_kept = mil::less(places, unsqueeze(mil::minimum(wanted, ends() - starts()), 1));
  const Value rows = mil::select(is_kept, unsqueeze(starts(), 1) + places, like(places, 0));
  return mil::select(unsqueeze(is_kept, 2), mil::gather(x, rows, 0), like(x, 0));
}

int64_t state_update_capacity(Node& node, size_t counts) {
  const int64_t capacity = node.integer("state_update_capacity", 0);
  if (capacity < 0 || capacity > mil::kMaxElements) node.refuse("its state_update_capacity is ", capacity);
  if ((capacity > 0) != node.has_input(counts))
    node.refuse("it has only one of capture_count and state_update_capacity");
  return capacity;
}

}  // namespace coreml_ep::onnx
