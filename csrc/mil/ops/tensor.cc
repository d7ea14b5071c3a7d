#include "mil/ops/tensor.h"

#include <cstring>

#include "mil/builder.h"
#include "mil/ops/elementwise.h"

namespace coreml_ep::mil {
namespace {

const OpFamily family{&reshape, &transpose,         &slice_by_index, &reverse,           &concat, &tile, &pad,
                      &gather,  &gather_along_axis, &scatter,        &scatter_along_axis};

Ints per_axis(const Op& op, std::string_view name, int64_t each = 1) {
  Ints values = op.ints(name);
  if (values.size() != op[0].rank() * each)
    fail(op.def->name, " has the ", name, " ", values, " for the shape ", op[0].shape());
  return values;
}

void check_indices(const Op& op) {
  if (op[1].dtype() != DType::int32 && op[1].dtype() != DType::int64)
    fail("indices cannot be ", op[1].dtype());
  if (op[1].count() > 0 && op[0].dim(op.integer("axis")) == 0)
    fail("no index is in range for the shape ", op[0].shape());
}

bool agree_off_axis(const Shape& a, Shape b, int64_t axis) {
  if (a.size() != b.size()) return false;
  b[axis] = a[axis];
  return a == b;
}

void check_scatter(const Op& op, bool shapes_fit) {
  check_indices(op);
  const std::string_view mode = op.text("mode");
  if (mode != "update" && mode != "add" && mode != "mul" && mode != "max" && mode != "min")
    fail("scatter has no mode ", mode);
  if (!shapes_fit || op[0].dtype() != op[2].dtype()) {
    fail("cannot scatter ", op[2].type(), " into ", op[0].type(), " by indices of shape ", op[1].shape());
  }
}

}  // namespace

namespace detail {

Value skip_if_same_shape(const Op& op) { return op.output().shape() == op[0].shape() ? op[0] : Value(); }

void reshape_type(const Op& op, OutputTypes& out) {
  const Shape shape = op.ints("shape");
  if (product(shape) != op[0].count()) fail("cannot reshape ", op[0].shape(), " to ", shape);
  out.add(op[0].dtype(), shape);
}

Value simpler_reshape(const Op& op) {
  if (op[0].constant()) return op[0].builder().constant(op.output().type(), op[0].constant());
  if (const Op* inner = op[0].from(reshape)) return reshape((*inner)[0], op.output().shape());
  return skip_if_same_shape(op);
}

void transpose_type(const Op& op, OutputTypes& out) {
  const Ints perm = per_axis(op, "perm");
  for (int64_t axis = 0; axis < op[0].rank(); ++axis) {
    if (!perm.contains(axis)) fail(perm, " is not an order of the axes of ", op[0].shape());
  }
  out.add(op[0].dtype(), permute(op[0].shape(), perm));
}

Value simpler_transpose(const Op& op) {
  const Ints perm = op.ints("perm");
  if (const Op* inner = op[0].from(transpose))
    return transpose((*inner)[0], permute(inner->ints("perm"), perm));
  int64_t previous = -1;
  for (const int64_t axis : perm) {
    if (op[0].shape()[axis] == 1) continue;
    if (axis < previous) return {};
    previous = axis;
  }
  return reshape(op[0], op.output().shape());  // only unit axes move
}

void slice_type(const Op& op, OutputTypes& out) {
  const Ints begin = per_axis(op, "begin"), end = per_axis(op, "end"), stride = per_axis(op, "stride");
  Shape shape = op[0].shape();
  for (size_t i = 0; i < shape.size(); ++i) {
    if (begin[i] < 0 || begin[i] > end[i] || end[i] > shape[i] || stride[i] < 1) {
      fail("cannot slice ", op[0].shape(), " from ", begin, " to ", end, " by ", stride);
    }
    shape[i] = begin[i] == end[i] ? 0 : (end[i] - begin[i] - 1) / stride[i] + 1;
  }
  out.add(op[0].dtype(), shape);
}

void reverse_type(const Op& op, OutputTypes& out) { same_type(op, out); }

void concat_type(const Op& op, OutputTypes& out) {
  const int64_t axis = op.integer("axis");
  Shape shape = op[0].shape();
  for (const Value part : op.inputs.subspan(1)) {
    if (part.dtype() != op[0].dtype() || !agree_off_axis(shape, part.shape(), axis)) {
      fail("cannot join ", op[0].type(), " and ", part.type(), " along axis ", axis);
    }
    shape[axis] += part.shape()[axis];
  }
  out.add(op[0].dtype(), shape);
}

Value simpler_concat(const Op& op) {
  Values parts;
  for (const Value part : op.inputs) {
    if (part.count() > 0) parts.push_back(part);
  }
  if (parts.size() == 1) return parts[0];
  return parts.size() < op.inputs.size() ? concat(parts, op.integer("axis")) : Value();
}

void tile_type(const Op& op, OutputTypes& out) {
  Shape shape = per_axis(op, "reps");
  for (size_t i = 0; i < shape.size(); ++i) {
    if (shape[i] < 0) fail("cannot repeat a tensor ", op.ints("reps"), " times");
    shape[i] = product(Ints{shape[i], op[0].shape()[i]});
  }
  out.add(op[0].dtype(), shape);
}

void pad_type(const Op& op, OutputTypes& out) {
  const Ints amounts = per_axis(op, "pad", 2);
  const std::string_view mode = op.text("mode");
  if (mode != "constant" && mode != "reflect" && mode != "replicate") fail("pad has no mode ", mode);
  Shape shape = op[0].shape();
  for (size_t i = 0; i < amounts.size(); ++i) {
    const int64_t amount = amounts[i], size = op[0].shape()[i / 2];
    const bool lacks_source = (mode == "reflect" && amount >= size) || (mode == "replicate" && size == 0);
    if (amount < 0 || amount > kMaxElements || (amount > 0 && lacks_source)) {
      fail("cannot pad ", op[0].shape(), " by ", amounts, " in mode ", mode);
    }
    shape[i / 2] += amount;
  }
  out.add(op[0].dtype(), shape);
}

void gather_type(const Op& op, OutputTypes& out) {
  check_indices(op);
  const int64_t axis = op.integer("axis");
  Shape shape = op[0].shape().first(axis);
  shape.append(op[1].shape());
  shape.append(op[0].shape().from(axis + 1));
  out.add(op[0].dtype(), shape);
}

void gather_along_axis_type(const Op& op, OutputTypes& out) {
  check_indices(op);
  if (!agree_off_axis(op[0].shape(), op[1].shape(), op.integer("axis"))) {
    fail("indices of shape ", op[1].shape(), " do not fit ", op[0].shape(), " along axis ",
         op.integer("axis"));
  }
  out.add(op[0].dtype(), op[1].shape());
}

void scatter_type(const Op& op, OutputTypes& out) {
  Shape updates = op[0].shape();
  updates[op.integer("axis")] = op[1].count();
  check_scatter(op, op[1].rank() == 1 && op[2].shape() == updates);
  same_type(op, out);
}

void scatter_along_axis_type(const Op& op, OutputTypes& out) {
  check_scatter(
      op, op[1].shape() == op[2].shape() && agree_off_axis(op[0].shape(), op[1].shape(), op.integer("axis")));
  same_type(op, out);
}

Value simpler_scatter(const Op& op) { return op[2].count() == 0 ? op[0] : Value(); }

}  // namespace detail

Value slice(Value x, int64_t axis, int64_t begin, int64_t end, int64_t stride) {
  axis = wrap_axis(axis, x.rank());
  Ints begins(x.rank(), 0), ends = x.shape(), strides(x.rank(), 1);
  begins[axis] = begin;
  ends[axis] = end;
  strides[axis] = stride;
  return slice_by_index(x, begins, ends, strides);
}

Value unsqueeze(Value x, int64_t axis) {
  Shape shape = x.shape();
  shape.insert(wrap_axis(axis, x.rank() + 1), 1);
  return reshape(x, shape);
}

Value squeeze(Value x, int64_t axis) {
  if (x.dim(axis) != 1) fail("cannot squeeze axis ", axis, " of ", x.shape());
  Shape shape = x.shape();
  shape.erase(wrap_axis(axis, x.rank()));
  return reshape(x, shape);
}

Value move_axis(Value x, int64_t from, int64_t to) {
  from = wrap_axis(from, x.rank());
  Ints perm = iota(0, x.rank());
  perm.erase(from);
  perm.insert(wrap_axis(to, x.rank()), from);
  return transpose(x, perm);
}

Value with_rank(Value x, int64_t rank) {
  if (x.rank() > rank) fail("the shape ", x.shape(), " has more than ", rank, " axes");
  Shape shape(rank - x.rank(), 1);
  shape.append(x.shape());
  return reshape(x, shape);
}

Value along_axis(Value x, int64_t axis, int64_t rank) {
  Shape shape(rank, 1);
  shape[wrap_axis(axis, rank)] = x.count();
  return reshape(x, shape);
}

Value broadcast_to(Value x, const Shape& shape) {
  if (broadcast(x.shape(), shape) != shape) fail("the shape ", x.shape(), " does not broadcast to ", shape);
  x = with_rank(x, static_cast<int64_t>(shape.size()));
  Ints reps = shape;
  for (size_t i = 0; i < reps.size(); ++i) {
    if (x.shape()[i] != 1) reps[i] = 1;
  }
  return tile(x, reps);
}

Value full(Value scalar, const Shape& shape) { return broadcast_to(reshape(scalar, {}), shape); }

Value arange(Builder& b, int64_t count, DType dtype) {
  const Value indices = b.generated({DType::int64, {count}}, mil::Key("arange"), [count](std::byte* out) {
    for (int64_t i = 0; i < count; ++i) std::memcpy(out + i * sizeof i, &i, sizeof i);
  });
  return cast(indices, dtype);
}

}  // namespace coreml_ep::mil
