#include "cpu/passes/views.h"

#include "mil/ops/tensor.h"

namespace coreml_ep::cpu {
namespace {

// The strides that show the same elements as `target`, unless that merges axes which are not adjacent.
std::optional<Ints> reshaped(Shape sizes, Ints strides, const Shape& target) {
  Ints* const walks[] = {&strides};
  merge_axes(sizes, walks, 1);
  Ints result(target.size(), 0);
  size_t run = sizes.size() - 1;
  int64_t taken = 1;
  for (size_t axis = target.size(); axis-- > 0;) {
    if (target[axis] == 1) continue;
    if (taken == sizes[run]) {
      --run;
      taken = 1;
    }
    result[axis] = strides[run] * taken;
    taken *= target[axis];
    if (sizes[run] % taken != 0) return std::nullopt;
  }
  return result;
}

// Turns the view of `op`'s operand into that of its result, if there is one.
bool follow(const Op& op, StridedCopy::View& view) {
  const Shape &from = op[0].shape(), &to = op.output().shape();
  if (op.is(mil::transpose)) {
    view.strides = mil::permute(view.strides, op.ints("perm"));
  } else if (op.is(mil::reshape)) {
    const auto strides = reshaped(from, view.strides, to);
    if (!strides) return false;
    view.strides = *strides;
  } else if (op.is(mil::slice_by_index)) {
    view.offset += offset_of(op.ints("begin"), view.strides);
    const Ints steps = op.ints("stride");
    for (size_t axis = 0; axis < to.size(); ++axis) view.strides[axis] *= to[axis] == 1 ? 0 : steps[axis];
  } else {
    return std::ranges::equal(from, to, [](int64_t a, int64_t b) { return a == b || a == 1; });
  }
  return true;
}

TracedView trace(Value value, int depth) {
  const Op* op = depth > 0 ? value.producer() : nullptr;
  if (op &&
      (op->is(mil::transpose) || op->is(mil::reshape) || op->is(mil::slice_by_index) || op->is(mil::tile))) {
    TracedView traced = trace((*op)[0], depth - 1);
    if (follow(*op, traced.view)) return traced;
  }
  return {value, {0, broadcast_strides(value.shape(), value.shape())}};
}

}  // namespace

TracedView trace_view(Value value) {
  constexpr int kMaxOps = 8;
  return trace(value, kMaxOps);
}

}  // namespace coreml_ep::cpu
