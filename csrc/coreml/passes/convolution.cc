// Makes convolutions fit Core ML: no axis above its limit, no padding on a transposed one, and no
// computed value where the op wants a constant.
#include "mil/ops/convolution.h"

#include "coreml/guard.h"
#include "mil/ops/elementwise.h"
#include "mil/ops/tensor.h"

namespace coreml_ep::coreml {
namespace {

constexpr int64_t kMaxAxis = 16384;  // of a convolution's input and weight: the size of a GPU texture

// x with `before` and `after` zeros on one axis.
Value pad_axis(Value x, int64_t axis, int64_t before, int64_t after) {
  Ints pad(2 * x.rank(), 0);
  pad[2 * axis] = before;
  pad[2 * axis + 1] = after;
  return mil::pad(x, pad, "constant", 0);
}

// A transposed one has no padding here.
struct Convolution {
  bool transposed;
  Value x, weight, bias;
  Ints strides, pad, dilations;
  int64_t groups;

  int64_t extent(int64_t axis) const { return (weight.dim(axis) - 1) * dilations[axis - 2] + 1; }
  int64_t outputs() const { return transposed ? weight.dim(1) * groups : weight.dim(0); }
  Convolution on(Value input) const {
    Convolution other = *this;
    other.x = input;
    return other;
  }
};

Value emit(const Convolution& c);

// Joins what `piece` makes of each range of at most `step` out of `count`.
template <class Piece>
Value in_pieces(int64_t count, int64_t step, int64_t axis, Piece piece) {
  step = mil::ceil_div(count, mil::ceil_div(count, step));
  Values pieces;
  for (int64_t begin = 0; begin < count; begin += step) {
    pieces.push_back(piece(begin, std::min(count, begin + step)));
  }
  return mil::concat(pieces, axis);
}

Value split_groups(const Convolution& c) {
  const int64_t inputs = c.x.dim(1) / c.groups, outputs = c.outputs() / c.groups;
  const int64_t rows = c.weight.dim(0) / c.groups, step = kMaxAxis / std::max(inputs, outputs);
  return in_pieces(c.groups, std::max<int64_t>(step, 1), 1, [&](int64_t begin, int64_t end) {
    Convolution part = c.on(mil::slice(c.x, 1, begin * inputs, end * inputs));
    part.weight = mil::slice(c.weight, 0, begin * rows, end * rows);
    if (c.bias) part.bias = mil::slice(c.bias, 0, begin * outputs, end * outputs);
    part.groups = end - begin;
    return emit(part);
  });
}

Value split_output_channels(const Convolution& c) {
  return in_pieces(c.outputs(), kMaxAxis, 1, [&](int64_t begin, int64_t end) {
    Convolution part = c;
    part.weight = mil::slice(c.weight, c.transposed ? 1 : 0, begin, end);
    if (c.bias) part.bias = mil::slice(c.bias, 0, begin, end);
    return emit(part);
  });
}

Value split_input_channels(const Convolution& c) {
  Value sum;
  for (int64_t begin = 0; begin < c.x.dim(1); begin += kMaxAxis) {
    const int64_t end = std::min(c.x.dim(1), begin + kMaxAxis);
    Convolution part = c.on(mil::slice(c.x, 1, begin, end));
    part.weight = mil::slice(c.weight, c.transposed ? 0 : 1, begin, end);
    if (sum) part.bias = {};
    sum = sum ? sum + emit(part) : emit(part);
  }
  return sum;
}

// Each range of outputs comes from the slice of the input that its windows cover.
Value split_spatial(Convolution c, int64_t axis) {
  const int64_t stride = c.strides[axis - 2], extent = c.extent(axis), side = 2 * (axis - 2);
  if (std::max(c.pad[side], c.pad[side + 1]) >= extent) {  // a slice could lie wholly in the padding
    c.x = pad_axis(c.x, axis, c.pad[side], c.pad[side + 1]);
    c.pad[side] = c.pad[side + 1] = 0;
  }
  const int64_t size = c.x.dim(axis), count = (size + c.pad[side] + c.pad[side + 1] - extent) / stride + 1;
  return in_pieces(count, (kMaxAxis - extent) / stride + 1, axis, [&](int64_t begin, int64_t end) {
    const int64_t first = begin * stride - c.pad[side], last = (end - 1) * stride + extent - c.pad[side];
    Convolution part = c.on(mil::slice(c.x, axis, std::max<int64_t>(first, 0), std::min(last, size)));
    part.pad[side] = std::max<int64_t>(-first, 0);
    part.pad[side + 1] = std::max<int64_t>(last - size, 0);
    return emit(part);
  });
}

// A range of inputs owns the outputs up to where the next range starts. Earlier inputs reach into
// those too, and one later input covers the gap that a stride wider than the kernel leaves.
Value split_spatial_transposed(const Convolution& c, int64_t axis) {
  const int64_t stride = c.strides[axis - 2], size = c.x.dim(axis), reach = (c.extent(axis) - 1) / stride;
  return in_pieces(size, kMaxAxis - reach - 1, axis, [&](int64_t begin, int64_t end) {
    const int64_t first = std::max<int64_t>(begin - reach, 0);
    const Value y = emit(c.on(mil::slice(c.x, axis, first, std::min(end + 1, size))));
    return mil::slice(y, axis, (begin - first) * stride, end == size ? y.dim(axis) : (end - first) * stride);
  });
}

bool is_dilated(const Ints& dilations) {
  return std::ranges::any_of(dilations, [](int64_t dilation) { return dilation > 1; });
}

// Computed weights exclude dilation, so the holes go into the weights.
Convolution without_dilation(Convolution c) {
  for (int64_t axis = 2; axis < c.x.rank(); ++axis) {
    const int64_t dilation = c.dilations[axis - 2];
    if (dilation == 1) continue;
    Shape shape = c.weight.shape();
    const auto [outer, size, inner] = mil::split_at(shape, axis);
    const Value spread = pad_axis(mil::reshape(c.weight, {outer * size, 1, inner}), 1, 0, dilation - 1);
    shape[axis] *= dilation;
    c.weight = mil::slice(mil::reshape(spread, shape), axis, 0, c.extent(axis));
    c.dilations[axis - 2] = 1;
  }
  return c;
}

Value emit(const Convolution& c) {
  if (c.x.dim(0) > kMaxAxis) {
    return in_pieces(c.x.dim(0), kMaxAxis, 0,
                     [&](int64_t begin, int64_t end) { return emit(c.on(mil::slice(c.x, 0, begin, end))); });
  }
  if (c.groups > 1 && std::max(c.x.dim(1), c.outputs()) > kMaxAxis) return split_groups(c);
  if (c.outputs() > kMaxAxis) return split_output_channels(c);
  if (c.x.dim(1) > kMaxAxis) return split_input_channels(c);
  if (is_dilated(c.dilations) && !is_weight(c.weight)) return emit(without_dilation(c));
  for (int64_t axis = 2; axis < c.x.rank(); ++axis) {
    if (std::max(c.x.dim(axis), c.weight.dim(axis)) <= kMaxAxis) continue;
    if (c.extent(axis) >= kMaxAxis) {
      mil::fail("Core ML cannot convolve with a window of ", c.extent(axis), " elements; its limit is ",
                kMaxAxis, ".");
    }
    return c.transposed ? split_spatial_transposed(c, axis) : split_spatial(c, axis);
  }
  return (c.transposed ? mil::conv_transpose : mil::conv)(c.x, c.weight, c.bias, c.strides, c.pad,
                                                          c.dilations, c.groups);
}

}  // namespace

Value legal_convolution(const Op& op, Operands in, Guard& guard) {
  // The zeros that fill the holes of computed weights would turn an infinity that they skip into NaN.
  if (is_dilated(op.ints("dilations")) && !is_weight(in[1])) guard.raise(mil::logical_not(is_finite(in[0])));
  const Ints pad = op.ints("pad");
  const bool transposed = op.is(mil::conv_transpose), computed_bias = in[2] && !in[2].constant();
  Value y = emit({transposed, in[0], in[1], computed_bias ? Value() : in[2], op.ints("strides"),
                  transposed ? Ints(pad.size(), 0) : pad, op.ints("dilations"), op.integer("groups")});
  // The compute units disagree on where a transposed convolution's padding goes.
  for (int64_t axis = 2; transposed && axis < y.rank(); ++axis) {
    y = mil::slice(y, axis, pad[2 * axis - 4], y.dim(axis) - pad[2 * axis - 3]);
  }
  return computed_bias ? y + mil::along_axis(in[2], 1, y.rank()) : y;
}

}  // namespace coreml_ep::coreml
