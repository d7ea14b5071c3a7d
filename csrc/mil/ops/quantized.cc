#include "mil/ops/quantized.h"

#include "mil/builder.h"
#include "mil/ops/convolution.h"
#include "mil/ops/linear.h"
#include "mil/ops/reduction.h"
#include "mil/ops/tensor.h"

namespace coreml_ep::mil {
namespace {

const OpFamily kFamily{&quantize,
                       &dequantize,
                       &constexpr_affine_dequantize,
                       &constexpr_blockwise_shift_scale,
                       &dynamic_quantize,
                       &matmul_integer,
                       &conv_integer,
                       &conv_quantized,
                       &matmul_blockwise};

void check_float(Value x) {
  if (!is_float(x.dtype())) fail("expected floats, but got ", x.type());
}

void check_bytes(DType dtype, Value zero_point) {
  if (!is_byte(dtype)) fail("expected int8 or uint8, but got ", dtype);
  if (zero_point && zero_point.dtype() != dtype) {
    fail("the zero point is ", zero_point.dtype(), ", but the data are ", dtype);
  }
}

void check_along_axis(Value parameter, Value x, int64_t axis) {
  if (!parameter || parameter.rank() == 0) return;
  if (parameter.shape() != Shape{x.dim(axis)}) {
    fail("a scale or zero point ", parameter.shape(), " does not fit axis ", axis, " of ", x.shape());
  }
}

void check_affine(const Op& op, DType quantized) {
  check_bytes(quantized, op[2]);
  check_float(op[1]);
  check_along_axis(op[1], op[0], op.integer("axis"));
  if (op[2] && op[2].shape() != op[1].shape()) {
    fail("the zero point ", op[2].shape(), " must have the scale's shape ", op[1].shape());
  }
}

void check_blocks(Value data, Value scale, Value offset) {
  if (!is_byte(data.dtype()) && !is_nibble(data.dtype())) check_float(data);
  check_float(scale);
  bool fits = data.rank() == scale.rank() && data.rank() > 0;
  for (int64_t i = 0; fits && i < data.rank(); ++i) {
    fits = scale.dim(i) > 0 && data.dim(i) % scale.dim(i) == 0;
  }
  if (!fits) fail("scales ", scale.shape(), " do not divide ", data.shape(), " into equal blocks");
  if (offset &&
      (offset.shape() != scale.shape() || (offset.dtype() != data.dtype() && !is_float(offset.dtype())))) {
    fail("the zero point ", offset.type(), " does not fit data ", data.type(), " and scales ", scale.shape());
  }
}

// A weight less its zero point as int32, by way of a compressed constant if MIL has one for it.
Value centered_weight(Value weight, Value zero_point) {
  if (!zero_point) zero_point = like(weight, 0);
  const bool per_column = zero_point.rank() == 1;
  if (!weight.constant() || !zero_point.constant() || (zero_point.count() != 1 && !per_column)) {
    return centered(weight, zero_point, DType::int32);
  }
  if (zero_point.count() == 1) zero_point = reshape(zero_point, {});
  const Value one = weight.builder().scalar(DType::fp32, 1);
  return cast(constexpr_affine_dequantize(weight, zero_point, one, -1), DType::int32);
}

// Pads an axis with a scalar that may be a computed value.
Value pad_with(Value x, Value scalar, int64_t axis, int64_t before, int64_t after) {
  if (before == 0 && after == 0) return x;
  const auto margin = [&](int64_t size) {
    Shape shape = x.shape();
    shape[axis] = size;
    return full(scalar, shape);
  };
  return concat({margin(before), x, margin(after)}, axis);
}

// im2col, and then a matmul_integer.
Value conv_as_matmul(const Op& op) {
  const Value weight = op[1], x_zero = op[2], weight_zero = op[3];
  const Ints strides = op.ints("strides"), pads = op.ints("pad"), dilations = op.ints("dilations");
  const int64_t groups = op.integer("groups"), filters = weight.dim(0), depth = weight.dim(1);
  const Shape kernel = weight.shape().from(2);
  const Shape sizes = window_output(op[0].shape().from(2), kernel, strides, pads, dilations);

  // The taps of one axis after another join the channels, the last axis innermost.
  Value x = move_axis(op[0], 1, -1);
  for (int64_t i = static_cast<int64_t>(kernel.size()) - 1; i >= 0; --i) {
    x = pad_with(x, x_zero ? x_zero : like(x, 0), i + 1, pads[2 * i], pads[2 * i + 1]);
    Values taps;
    for (int64_t tap = 0; tap < kernel[i]; ++tap) {
      const int64_t first = tap * dilations[i];
      taps.push_back(slice(x, i + 1, first, first + (sizes[i] - 1) * strides[i] + 1, strides[i]));
    }
    x = concat(taps, -1);
  }

  Shape result = x.shape();
  result.back() = filters;
  const int64_t taps = product(kernel), pixels = x.count() / x.dim(-1), width = filters / groups;
  const Value columns = transpose(reshape(weight, {groups, width, depth, taps}), {0, 3, 2, 1});
  if (groups == 1) return matmul_integer(x, reshape(columns, {taps * depth, filters}), x_zero, weight_zero);

  const Value rows = transpose(reshape(x, {pixels, taps, groups, depth}), {2, 0, 1, 3});
  const bool per_filter = weight_zero && weight_zero.rank() == 1;
  const Value y = matmul_integer(reshape(rows, {groups, pixels, taps * depth}),
                                 reshape(columns, {groups, taps * depth, width}), x_zero,
                                 per_filter ? reshape(weight_zero, {groups, 1, width}) : weight_zero);
  return reshape(transpose(y, {1, 0, 2}), result);
}

// Whether every sum of a conv_quantized is a whole number that fp32 holds, whatever the input.
bool sums_fit_fp32(const Op& op) {
  const int64_t filters = op[1].dim(0);
  const Value rows = reshape(op[1], {filters, op[1].count() / filters});
  const Value weights = centered(rows, reshape(op[3], {op[3].count(), 1}), DType::fp32);
  const auto [low, high] = range_of(op[0].dtype());
  const double zero = op[2].real();
  Value largest = reduce_sum(abs(weights), {1}, /*keep_dims=*/false) * std::max(zero - low, high - zero);
  if (op[4]) largest = largest + abs(cast(op[4], DType::fp32));
  return reduce_max(largest, {0}, /*keep_dims=*/false).real() < 0x1p24;
}

}  // namespace

Value to_quantized(Value x, Value scale, Value zero_point, DType dtype) {
  Value steps = round(cast(x, DType::fp32) / cast(scale, DType::fp32));
  if (zero_point) steps = steps + cast(zero_point, DType::fp32);
  const auto [low, high] = range_of(dtype);
  return cast(clip(steps, low, high), dtype);
}

Value centered(Value x, Value zero_point, DType dtype) {
  return zero_point ? cast(x, dtype) - cast(zero_point, dtype) : cast(x, dtype);
}

Value widen_nibbles(Value x) {
  if (!x || !is_nibble(x.dtype())) return x;
  return cast(x, x.dtype() == DType::int4 ? DType::int8 : DType::uint8);
}

Value affine_weight(Value data, Value scale, Value offset) {
  data = widen_nibbles(data);
  offset = offset ? widen_nibbles(offset) : full(like(data, 0), scale.shape());
  if (is_float(offset.dtype())) offset = cast(offset, DType::fp32);
  const auto flat = [](Value v) { return reshape(v, v.count() == 1 ? Shape{} : Shape{v.count()}); };
  for (int64_t axis = 0; axis < data.rank(); ++axis) {
    const bool only_this_axis = scale.dim(axis) == data.dim(axis) && scale.count() == scale.dim(axis);
    if (scale.count() == 1 || only_this_axis) {
      return constexpr_affine_dequantize(data, flat(offset), flat(scale), axis);
    }
  }

  // Each block becomes a row with a scale of its own.
  Shape split;
  Ints outer, inner;
  for (int64_t axis = 0; axis < data.rank(); ++axis) {
    const int64_t sizes[] = {scale.dim(axis), data.dim(axis) / scale.dim(axis)};
    for (int part = 0; part < 2; ++part) {
      if (sizes[part] == 1) continue;
      (part == 0 ? outer : inner).push_back(split.size());
      split.push_back(sizes[part]);
    }
  }
  outer.append(inner);
  const Value blocks = transpose(reshape(data, split), outer);
  const Value rows = reshape(blocks, {scale.count(), data.count() / scale.count()});
  const Value weight = constexpr_affine_dequantize(rows, flat(offset), flat(scale), 0);
  return reshape(transpose(reshape(weight, blocks.shape()), inverse_of(outer)), data.shape());
}

namespace detail {

void quantize_type(const Op& op, OutputTypes& out) {
  check_float(op[0]);
  check_affine(op, op.dtype("output_dtype"));
  out.add(op.dtype("output_dtype"), op[0].shape());
}

void dequantize_type(const Op& op, OutputTypes& out) {
  check_affine(op, op[0].dtype());
  out.add(op[1].dtype(), op[0].shape());
}

void affine_weight_type(const Op& op, OutputTypes& out) {
  check_bytes(op[0].dtype(), is_float(op[1].dtype()) ? Value() : op[1]);
  check_float(op[2]);
  for (const Value parameter : {op[1], op[2]}) check_along_axis(parameter, op[0], op.integer("axis"));
  out.add(op[2].dtype(), op[0].shape());
}

void blockwise_weight_type(const Op& op, OutputTypes& out) {
  check_blocks(op[0], op[1], op[2]);
  out.add(op[1].dtype(), op[0].shape());
}

void dynamic_quantize_type(const Op& op, OutputTypes& out) {
  check_float(op[0]);
  if (op[0].count() == 0) fail("an empty tensor has no range");
  out.add(DType::uint8, op[0].shape());
  out.add(op[0].dtype(), {});
  out.add(DType::uint8, {});
}

void matmul_integer_type(const Op& op, OutputTypes& out) {
  const Value x = op[0], y = op[1];
  for (size_t i = 0; i < 2; ++i) {
    const Value zero_point = op[i + 2];
    check_bytes(op[i].dtype(), zero_point);
    if (zero_point && broadcast(op[i].shape(), zero_point.shape()) != op[i].shape()) {
      fail("the zero point ", zero_point.shape(), " does not fit ", op[i].shape());
    }
  }
  if (x.rank() < 2 || y.rank() < 2 || x.dim(-1) != y.dim(-2)) {
    fail("cannot multiply ", x.shape(), " by ", y.shape());
  }
  Shape shape = broadcast(x.shape().first(x.rank() - 2), y.shape().first(y.rank() - 2));
  shape.append(Shape{x.dim(-2), y.dim(-1)});
  out.add(DType::int32, shape);
}

void conv_integer_type(const Op& op, OutputTypes& out) {
  const Value x = op[0], weight = op[1];
  check_bytes(x.dtype(), op[2]);
  check_bytes(weight.dtype(), op[3]);
  const int64_t groups = op.integer("groups");
  if (x.rank() < 3 || x.rank() > 5 || weight.rank() != x.rank() || groups < 1 || groups > x.dim(1) ||
      x.dim(1) != weight.dim(1) * groups || weight.dim(0) % groups != 0) {
    fail("cannot convolve ", x.shape(), " with ", weight.shape(), " in ", groups, " groups");
  }
  if (op[2] && op[2].rank() != 0) fail("the input's zero point must be a scalar, but is ", op[2].shape());
  check_along_axis(op[3], weight, 0);
  Shape shape = window_output(x.shape().from(2), weight.shape().from(2), op.ints("strides"), op.ints("pad"),
                              op.ints("dilations"));
  shape.insert(0, x.dim(0));
  shape.push_back(weight.dim(0));
  out.add(DType::int32, shape);
}

void conv_quantized_type(const Op& op, OutputTypes& out) {
  OutputTypes sums;
  conv_integer_type(op, sums);
  check_bytes(op[6].dtype(), {});
  check_along_axis(op[5], op[1], 0);
  if (op[4] && op[4].type() != Type{DType::int32, {op[1].dim(0)}}) {
    fail("the bias ", op[4].type(), " does not fit ", op[1].dim(0), " filters");
  }
  Shape shape = sums.types[0].shape.first(op[0].rank() - 1);
  shape.insert(1, op[1].dim(0));
  out.add(op[6].dtype(), shape);
}

void matmul_blockwise_type(const Op& op, OutputTypes& out) {
  const Value x = op[0], data = op[1], scale = op[2], bias = op[4];
  check_blocks(data, scale, op[3]);
  if (x.dtype() != scale.dtype() || x.rank() < 2 || data.rank() != 2 || x.dim(-1) != data.dim(1) ||
      scale.dim(0) != data.dim(0)) {
    fail("cannot multiply ", x.type(), " by the transpose of ", data.shape(), " with scales ", scale.type());
  }
  if (bias && bias.type() != Type{x.dtype(), {data.dim(0)}}) {
    fail("the bias ", bias.type(), " does not fit ", data.dim(0), " columns");
  }
  Shape shape = x.shape();
  shape.back() = data.dim(0);
  out.add(x.dtype(), shape);
}

Values expand_dynamic_quantize(const Op& op) {
  // As in the CPU's step, NaN does not count for the range and becomes 0.
  const auto nan_as = [](Value v, double number) { return select(equal(v, v), v, like(v, number)); };
  const Value x = nan_as(reshape(op[0], {op[0].count()}), 0), zero = like(x, 0);
  const Value low = minimum(reduce_min(x, {0}, /*keep_dims=*/false), zero);
  const Value high = maximum(reduce_max(x, {0}, /*keep_dims=*/false), zero);
  const Value one = like(x, 1), scale = select(equal(low, high), one, (high - low) / 255.0);
  const Value zero_point = to_quantized(nan_as(-low / scale, 255), one, {}, DType::uint8);
  return {to_quantized(nan_as(op[0] / scale, -255), one, zero_point, DType::uint8), scale, zero_point};
}

Values expand_matmul_integer(const Op& op) {
  return {dot(centered(op[0], op[2], DType::int32), centered_weight(op[1], op[3]))};
}

Values expand_conv_integer(const Op& op) { return {conv_as_matmul(op)}; }

// The sums are scaled only once they are complete, so that a tie stays a tie.
Values expand_conv_quantized(const Op& op) {
  const Value scale = op[5], one = like(scale, 1), bias = op[4];
  const Ints strides = op.ints("strides"), pads = op.ints("pad"), dilations = op.ints("dilations");
  const int64_t groups = op.integer("groups");
  Value sums;
  if (sums_fit_fp32(op)) {
    const Value weight = constexpr_affine_dequantize(op[1], op[3], one, /*axis=*/0);
    const Value x = dequantize(op[0], one, op[2], /*axis=*/0);
    sums = conv(x, weight, bias ? cast(bias, DType::fp32) : bias, strides, pads, dilations, groups);
    sums = round(sums);  // a fast convolution, such as Winograd's, is not exact even on whole numbers
  } else {
    sums = conv_integer(op[0], op[1], op[2], op[3], strides, pads, dilations, groups);
    sums = move_axis(cast(bias ? sums + bias : sums, DType::fp32), -1, 1);
  }
  const Value steps = sums * (scale.rank() > 0 ? along_axis(scale, 1, sums.rank()) : scale);
  return {to_quantized(steps, one, op[6], op[6].dtype())};
}

Values expand_matmul_blockwise(const Op& op) {
  const Value weight = constexpr_blockwise_shift_scale(op[1], op[2], op[3]);
  const Value y = matmul(op[0], weight, /*transpose_x=*/false, /*transpose_y=*/true);
  return {op[4] ? y + op[4] : y};
}

}  // namespace detail
}  // namespace coreml_ep::mil
