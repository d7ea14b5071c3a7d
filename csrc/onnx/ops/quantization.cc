// QuantizeLinear, DequantizeLinear and DynamicQuantizeLinear.
#include "onnx/ops/quantization.h"

#include "mil/ops/elementwise.h"
#include "mil/ops/quantized.h"
#include "mil/ops/representation.h"
#include "mil/ops/tensor.h"

namespace coreml_ep::onnx {
namespace {

bool is_fixed(const Quantization& how) {
  return how.scale.constant() && (!how.zero_point || how.zero_point.constant());
}

// The same, with scale and zero point of x's rank, an axis from the front, and blocks only where they matter.
Quantization aligned(Value x, Quantization how) {
  if (how.zero_point && how.zero_point.count() != how.scale.count()) {
    fail("the zero point ", how.zero_point.shape(), " must have the scale's shape ", how.scale.shape());
  }
  Shape shape(x.rank(), 1);
  if (how.scale.count() == 1) {
    how.axis = how.block_size = 0;
  } else {
    how.axis = mil::wrap_axis(how.axis, x.rank());
    if (how.block_size > 0) shape = x.shape();
    shape[how.axis] = mil::ceil_div(x.dim(how.axis), std::max<int64_t>(how.block_size, 1));
    if (how.scale.shape() != (how.block_size > 0 ? shape : Shape{shape[how.axis]})) {
      fail("the scale ", how.scale.shape(), " does not fit axis ", how.axis, " of ", x.shape(),
           " with block size ", how.block_size);
    }
    how.block_size = std::min(how.block_size, x.dim(how.axis));
  }
  how.scale = mil::reshape(how.scale, shape);
  if (how.zero_point) how.zero_point = mil::reshape(how.zero_point, shape);
  return how;
}

// A scale or zero point for each element along the axis.
Value per_element(Value parameter, Value x, const Quantization& how) {
  if (!parameter || how.block_size == 0) return parameter;
  Ints repeats(x.rank() + 1, 1);
  repeats[how.axis + 1] = how.block_size;
  Shape shape = parameter.shape();
  shape[how.axis] *= how.block_size;
  const Value repeated = mil::tile(unsqueeze(mil::widen_nibbles(parameter), how.axis + 1), repeats);
  return slice(mil::reshape(repeated, shape), how.axis, 0, x.dim(how.axis));
}

// MIL's quantize and dequantize take constant scalars or vectors, and refuse a scale of 0.
bool suits_mil(const Quantization& how, DType dtype) {
  return mil::is_byte(dtype) && how.block_size == 0 && is_fixed(how) && how.scale.scalar() != 0.0 &&
         (!how.zero_point || how.zero_point.dtype() == dtype);
}

// As in ONNX Runtime, NaN is quantised to the least integer.
Value nan_as_least(Value steps) { return mil::select(mil::equal(steps, steps), steps, like(steps, -0x1p20)); }

Value flat(Value parameter) {
  if (!parameter) return {};
  return mil::reshape(parameter, parameter.count() == 1 ? Shape{} : Shape{parameter.count()});
}

// MIL has no short last block, so the weight is padded and the excess cut off.
Value compressed_weight(Value x, const Quantization& how) {
  const int64_t size = x.dim(how.axis);
  const int64_t excess = how.block_size > 0 ? mil::round_up(size, how.block_size) - size : 0;
  if (excess == 0) return mil::constexpr_blockwise_shift_scale(x, how.scale, how.zero_point);
  Ints pad(2 * x.rank());
  pad[2 * how.axis + 1] = excess;
  const Value padded = mil::pad(mil::widen_nibbles(x), pad, "constant", 0);
  return slice(mil::constexpr_blockwise_shift_scale(padded, how.scale, mil::widen_nibbles(how.zero_point)),
               how.axis, 0, size);
}

Quantization read_attributes(Node& node) {
  node.accepts_four_bits();
  const int64_t block_size = node.integer("block_size", 0);
  if (block_size < 0) node.refuse("its block size is negative");
  if (!mil::is_float(node.input_type(1))) node.refuse("its scale is not a float");
  return {{}, {}, node.integer("axis", 1), block_size};
}

// To a type that is only storage. Integers saturate here, and floats as they are encoded.
Value quantize_to_codes(Value x, const Quantization& given, DType dtype, bool saturate) {
  if (x.count() == 0) return mil::cast(x, dtype);
  const Quantization how = aligned(x, given);
  const auto each = [&](Value parameter) { return mil::cast(per_element(parameter, x, how), DType::fp32); };
  const Value steps = mil::cast(x, DType::fp32) / each(how.scale);
  // As in ONNX Runtime, the zero point of a float counts as 0.
  if (mil::working_type(dtype) == DType::fp32) return mil::convert(steps, dtype, {.saturate = saturate});
  const int levels = 1 << mil::bits_of(dtype),
            low = mil::working_type(dtype) == DType::int8 ? -levels / 2 : 0;
  const Value rounded = mil::round(nan_as_least(steps));
  const Value whole = how.zero_point ? rounded + each(how.zero_point) : rounded;
  return mil::cast(mil::clip(whole, low, low + levels - 1), dtype);
}

// The roundings are written out, since a back end may compute fp16 with more precision.
Value divide_in_fp16(Value x, const Quantization& given) {
  const auto rounded = [](Value v) { return mil::cast(mil::cast(v, DType::fp16), DType::fp32); };
  const Quantization how = aligned(x, given);
  return rounded(rounded(x) / rounded(per_element(how.scale, x, how)));
}

Emitter quantize_linear(Node& node) {
  const Quantization how = read_attributes(node);
  node.output_type(0);
  const DType dtype = *dtype_of_onnx(node.output(0).onnx_type);
  if (mil::bits_of(dtype) > 16) node.refuse("it computes ", dtype, " values");
  node.ignore("output_dtype");
  const bool saturate = node.flag("saturate", /*otherwise=*/true);
  const int64_t precision = node.integer("precision", 0);
  const bool in_fp16 = dtype_of_onnx(precision) == DType::fp16;
  if (precision != 0 && !in_fp16 && dtype_of_onnx(precision) != DType::fp32)
    node.refuse("it divides in neither fp32 nor fp16");
  return [=](Builder&, Inputs in) {
    Value x = in[0];
    Quantization given{in[1], in[2], how.axis, how.block_size};
    if (in_fp16 && x.count() > 0) {
      x = divide_in_fp16(x, given);
      given.scale = mil::full(like(x, 1), given.scale.shape());
    }
    return mil::is_coded(dtype) ? quantize_to_codes(x, given, dtype, saturate) : quantize(x, given, dtype);
  };
}

Emitter dequantize_linear(Node& node) {
  const Quantization how = read_attributes(node);
  const DType dtype = node.output_type(0);
  node.ignore("output_dtype");
  return [=](Builder&, Inputs in) {
    const Value scale = in[1].dtype() == dtype ? in[1] : mil::cast(in[1], DType::fp32);
    return mil::cast(dequantize(in[0], {scale, in[2], how.axis, how.block_size}), dtype);
  };
}

Emitter dynamic_quantize_linear(Node&) {
  return [](Builder& b, Inputs in) -> Outputs {
    if (in[0].count() > 0) return mil::dynamic_quantize(in[0]);
    return {mil::cast(in[0], DType::uint8), like(in[0], 1), b.scalar(DType::uint8, 0)};
  };
}

const Operators kOperators{
    {"QuantizeLinear", quantize_linear},
    {"DequantizeLinear", dequantize_linear},
    {"DynamicQuantizeLinear", dynamic_quantize_linear},
    {"com.microsoft.QuantizeLinear", quantize_linear},
    {"com.microsoft.DequantizeLinear", dequantize_linear},
};

}  // namespace

Value quantize(Value x, const Quantization& given, DType dtype) {
  if (x.count() == 0) return mil::cast(x, dtype);
  const Quantization how = aligned(x, given);
  if (suits_mil(how, dtype) && x.rank() > 0 && x.dtype() == how.scale.dtype()) {
    return mil::quantize(x, flat(how.scale), flat(how.zero_point), how.axis, dtype);
  }
  const Value steps = mil::cast(x, DType::fp32) / mil::cast(per_element(how.scale, x, how), DType::fp32);
  return to_quantized(nan_as_least(steps), like(steps, 1), per_element(how.zero_point, x, how), dtype);
}

Value dequantize(Value x, const Quantization& given) {
  if (x.count() == 0) return mil::cast(x, given.scale.dtype());
  const Quantization how = aligned(x, given);
  if (x.count() > 1 && is_fixed(how) && x.constant() && mil::bits_of(x.dtype()) <= 8) {
    return compressed_weight(x, how);
  }
  if (x.rank() > 0 && suits_mil(how, x.dtype())) {
    return mil::dequantize(x, flat(how.scale), flat(how.zero_point), how.axis);
  }
  const Value steps = centered(x, per_element(how.zero_point, x, how), DType::fp32);
  return mil::cast(steps * mil::cast(per_element(how.scale, x, how), DType::fp32), how.scale.dtype());
}

}  // namespace coreml_ep::onnx
