// Operators that read or write the elements that another tensor names.
#include "onnx/ops/indexing.h"

#include "mil/ops/bounds.h"
#include "mil/ops/tensor.h"
#include "onnx/choice.h"
#include "onnx/ops/attention.h"
#include "onnx/vocabulary.h"

namespace coreml_ep::onnx {
namespace {

// One known index is a slice, which the CPU can often take without copying.
Emitter gather(Node& node) {
  const int64_t given_axis = node.integer("axis", 0);
  return [=](Builder&, Inputs in) {
    const Value x = in[0], indices = in[1];
    if (x.constant() || !indices.constant() || indices.count() != 1)
      return mil::gather(x, indices, given_axis);
    const int64_t axis = mil::wrap_axis(given_axis, x.rank()), size = x.dim(axis), index = indices.integer();
    if (index < -size || index >= size) fail("index ", index, " is out of range for a size of ", size);
    const int64_t begin = index < 0 ? index + size : index;
    Shape shape = x.shape().first(axis);
    shape.append(indices.shape());
    shape.append(x.shape().from(axis + 1));
    return mil::reshape(mil::slice(x, axis, begin, begin + 1), shape);
  };
}

// x with its leading part replaced.
Value with_corner(Value x, Value part, int64_t axis = 0) {
  if (part.shape() == x.shape()) return part;
  const int64_t cut = part.dim(axis);
  const Value front = with_corner(mil::slice(x, axis, 0, cut), part, axis + 1);
  return mil::concat({front, mil::slice(x, axis, cut, x.dim(axis))}, axis);
}

Emitter gather_elements(Node& node) {
  const int64_t given_axis = node.integer("axis", 0);
  return [=](Builder&, Inputs in) {
    const int64_t axis = mil::wrap_axis(given_axis, in[0].rank());
    return mil::gather_along_axis(corner(in[0], in[1], axis), in[1], axis);
  };
}

// How updates join the data. Arithmetic on bools and short integers happens in int32.
class Merge {
 public:
  explicit Merge(Node& node) : mode_(node.text("reduction", "none")) {
    if (mode_ == "none") {
      mode_ = "update";
    } else if (mode_ != "add" && mode_ != "mul" && mode_ != "max" && mode_ != "min") {
      node.refuse("its reduction ", mode_, " is not supported");
    }
  }

  Value operator()(const mil::Scatter& scatter, Value x, Value indices, Value updates, int64_t axis) const {
    const bool widen = mode_ != "update" && !mil::is_float(x.dtype()) && mil::bits_of(x.dtype()) < 32;
    const DType type = widen ? DType::int32 : x.dtype();
    return mil::cast(scatter(mil::cast(x, type), indices, mil::cast(updates, type), axis, mode_), x.dtype());
  }

 private:
  std::string mode_;
};

Emitter scatter_elements(Node& node) {
  return [given_axis = node.integer("axis", 0), merge = Merge(node)](Builder&, Inputs in) {
    const int64_t axis = mil::wrap_axis(given_axis, in[0].rank());
    const Value part = merge(mil::scatter_along_axis, corner(in[0], in[1], axis), in[1], in[2], axis);
    return with_corner(in[0], part);
  };
}

// index * stride. Looking it up wraps a negative index and catches one that is out of range.
Value checked_offsets(Value indices, int64_t size, int64_t stride) {
  Builder& b = indices.builder();
  return mil::gather(mil::arange(b, size, DType::int64) * b.integer(stride), indices, 0);
}

void check_tuples(Value x, Value tuples, int64_t batch_dims) {
  if (batch_dims < 0 || batch_dims >= tuples.rank() || batch_dims + tuples.dim(-1) > x.rank() ||
      x.shape().first(batch_dims) != tuples.shape().first(batch_dims)) {
    fail("indices of shape ", tuples.shape(), " do not fit ", x.shape(), " with ", batch_dims, " batch axes");
  }
}

// The rows of flatten_at(x, batch_dims + k) that index tuples of length k name, in the tuples' shape.
Value rows_named(Value x, Value tuples, int64_t batch_dims) {
  const Shape shape = tuples.shape().first(tuples.rank() - 1);
  const int64_t length = tuples.dim(-1), batches = mil::product(shape.first(batch_dims));
  if (length == 1 && batches == 1) return mil::reshape(tuples, shape);

  Builder& b = x.builder();
  const int64_t per_batch = mil::product(shape.from(batch_dims));
  const Value table = mil::reshape(tuples, {batches, per_batch, length});
  Value rows;
  int64_t stride = 1;
  for (int64_t i = length - 1; i >= 0; --i) {
    const Value offsets = checked_offsets(mil::slice(table, 2, i, i + 1), x.dim(batch_dims + i), stride);
    rows = rows ? rows + offsets : offsets;
    stride *= x.dim(batch_dims + i);
  }
  if (rows && batches == 1) return mil::reshape(rows, shape);
  const Value starts = mil::along_axis(mil::arange(b, batches, DType::int64) * b.integer(stride), 0, 3);
  return mil::reshape(rows ? rows + starts : mil::tile(starts, {1, per_batch, 1}), shape);
}

// The shape of what the tuples select: theirs without the last axis, then the axes of x that they leave.
Shape selected_shape(Value x, Value tuples, int64_t batch_dims) {
  Shape shape = tuples.shape().first(tuples.rank() - 1);
  shape.append(x.shape().from(batch_dims + tuples.dim(-1)));
  return shape;
}

Emitter gather_nd(Node& node) {
  const int64_t batch_dims = node.integer("batch_dims", 0);
  return [=](Builder&, Inputs in) {
    check_tuples(in[0], in[1], batch_dims);
    const Shape shape = selected_shape(in[0], in[1], batch_dims);
    if (mil::product(shape) == 0) return mil::full(mil::like(in[0], 0), shape);  // whatever the indices are
    const Value rows = rows_named(in[0], in[1], batch_dims);
    const Value table = flatten_at(in[0], batch_dims + in[1].dim(-1));
    return mil::reshape(mil::gather(table, mil::reshape(rows, {rows.count()}), 0), shape);
  };
}

Emitter scatter_nd(Node& node) {
  return [merge = Merge(node)](Builder&, Inputs in) {
    check_tuples(in[0], in[1], 0);
    const Value x = in[0], rows = rows_named(x, in[1], 0), table = flatten_at(x, in[1].dim(-1));
    const Shape wanted = selected_shape(x, in[1], 0);
    if (in[2].shape() != wanted) fail("the updates must have the shape ", wanted, ", not ", in[2].shape());
    const Value updates = mil::reshape(in[2], {rows.count(), table.dim(1)});
    return mil::reshape(merge(mil::scatter, table, mil::reshape(rows, {rows.count()}), updates, 0),
                        x.shape());
  };
}

Emitter tensor_scatter(Node& node) {
  enum class Mode : uint8_t { linear, circular };
  const bool circular = choice<Mode>(node, "mode", {"linear", "circular"}) == Mode::circular;
  const int64_t given_axis = node.integer("axis", -2);
  return [=](Builder& b, Inputs in) {
    const Value starts = in[2] ? in[2] : mil::full(b.integer(0), {in[0].dim(0)});
    return write_rows(in[0], in[1], starts, mil::wrap_axis(given_axis, in[0].rank()), circular);
  };
}

Emitter reverse_sequence(Node& node) {
  const int64_t batch_axis = node.integer("batch_axis", 1), time_axis = node.integer("time_axis", 0);
  if ((batch_axis != 0 && batch_axis != 1) || time_axis != 1 - batch_axis) {
    node.refuse("its batch and time axes are not 0 and 1");
  }
  return [=](Builder& b, Inputs in) {
    const Value x = in[0];
    if (x.rank() < 2 || in[1].shape() != Shape{x.dim(batch_axis)}) {
      fail("lengths of shape ", in[1].shape(), " do not fit ", x.shape());
    }
    const Value lengths =
        mil::along_axis(mil::check_bounds(in[1], x.dim(time_axis), "sequence length"), batch_axis, 2);
    const Value time = mil::along_axis(mil::arange(b, x.dim(time_axis), DType::int64), time_axis, 2);
    const Value source = mil::select(mil::less(time, lengths), lengths - 1.0 - time, time);
    const Value batch = mil::along_axis(mil::arange(b, x.dim(batch_axis), DType::int64), batch_axis, 2);
    const Ints strides{x.dim(1), 1};
    const Value rows = checked_offsets(source, x.dim(time_axis), strides[time_axis]) +
                       batch * b.integer(strides[batch_axis]);
    return mil::reshape(mil::gather(flatten_at(x, 2), rows, 0), x.shape());
  };
}

const Operators kOperators{
    {"Gather", gather},
    {"GatherElements", gather_elements},
    {"GatherND", gather_nd},
    {"ReverseSequence", reverse_sequence},
    {"Scatter", scatter_elements},
    {"ScatterElements", scatter_elements},
    {"ScatterND", scatter_nd},
    {"TensorScatter", tensor_scatter},
};

}  // namespace

Value corner(Value x, Value indices, int64_t axis) {
  const Shape& sizes = indices.shape();
  Shape end = sizes;
  if (indices.rank() == x.rank()) end[axis] = x.dim(axis);
  if (indices.rank() != x.rank() || !std::ranges::equal(end, x.shape(), std::less_equal())) {
    fail("indices of shape ", sizes, " do not fit ", x.shape(), " along axis ", axis);
  }
  return mil::slice_by_index(x, Ints(x.rank(), 0), end, Ints(x.rank(), 1));
}

}  // namespace coreml_ep::onnx
