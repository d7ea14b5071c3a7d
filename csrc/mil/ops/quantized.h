// Ops on quantised tensors: MIL's own conversions and compressed weights, and the products that MIL lacks.
// A real number is scale * (integer - zero point). Quantising rounds ties to even and saturates.
#pragma once

#include "mil/op_def.h"

namespace coreml_ep::mil {

namespace detail {
void quantize_type(const Op& op, OutputTypes& out);
void dequantize_type(const Op& op, OutputTypes& out);
void affine_weight_type(const Op& op, OutputTypes& out);
void blockwise_weight_type(const Op& op, OutputTypes& out);
void dynamic_quantize_type(const Op& op, OutputTypes& out);
void matmul_integer_type(const Op& op, OutputTypes& out);
void conv_integer_type(const Op& op, OutputTypes& out);
void conv_quantized_type(const Op& op, OutputTypes& out);
void matmul_blockwise_type(const Op& op, OutputTypes& out);
Values expand_dynamic_quantize(const Op& op);
Values expand_matmul_integer(const Op& op);
Values expand_conv_integer(const Op& op);
Values expand_conv_quantized(const Op& op);
Values expand_matmul_blockwise(const Op& op);
}  // namespace detail

// Between floats and int8 or uint8. Scale and zero point are constants: scalars, or vectors along `axis`.
// With scalars `axis` means nothing, and a package must leave it out.
inline constexpr Def<Value(Value input, Value scale, Value zero_point, int64_t axis, DType output_dtype)>
    quantize{"quantize", "input scale zero_point? axis output_dtype", {Domain::mixed, detail::quantize_type}};
inline constexpr Def<Value(Value input, Value scale, Value zero_point, int64_t axis)> dequantize{
    "dequantize", "input scale zero_point? axis", {Domain::mixed, detail::dequantize_type}};

// An 8-bit weight. Scale and zero point are each a scalar or a vector along `axis`.
inline constexpr Def<Value(Value quantized_data, Value zero_point, Value scale, Axis axis)>
    constexpr_affine_dequantize{"constexpr_affine_dequantize",
                                "quantized_data zero_point scale axis",
                                {Domain::mixed, detail::affine_weight_type, nullptr, nullptr, true}};
// A 4- or 8-bit weight, from CoreML8 on. `scale` has the data's rank and sizes that divide the data's.
// `offset` has the scale's shape, and the data's type or a float one. Builders emit this form.
inline constexpr Def<Value(Value data, Value scale, Value offset)> constexpr_blockwise_shift_scale{
    "constexpr_blockwise_shift_scale",
    "data scale offset?",
    {Domain::mixed, detail::blockwise_weight_type, nullptr, nullptr, true}};

// uint8 over the range of x and 0, then the scalar scale and zero point that it chose.
inline constexpr Def<Values(Value x)> dynamic_quantize{
    "dynamic_quantize",
    "x",
    {Domain::mixed, detail::dynamic_quantize_type, nullptr, detail::expand_dynamic_quantize}};

// Exact int32 products of 8-bit tensors less their zero points, which may be computed values. They expand
// to int32 matmuls, so no choice of float precision touches the sums.
// Operands are as matmul's, and each zero point broadcasts to its operand.
inline constexpr Def<Value(Value x, Value y, Value x_zero_point, Value y_zero_point)> matmul_integer{
    "matmul_integer",
    "x y x_zero_point? y_zero_point?",
    {Domain::mixed, detail::matmul_integer_type, nullptr, detail::expand_matmul_integer}};
// Operands are as conv's, but the result is [N, ..., C_out]. The zero point of x is a scalar, and that of
// the weight a scalar or [C_out].
inline constexpr Def<Value(Value x, Value weight, Value x_zero_point, Value weight_zero_point, Ints strides,
                           Ints pad, Ints dilations, int64_t groups)>
    conv_integer{"conv_integer",
                 "x weight x_zero_point? weight_zero_point? strides pad dilations groups",
                 {Domain::mixed, detail::conv_integer_type, nullptr, detail::expand_conv_integer}};

// The same sums plus an int32 bias, times an fp32 scale (a scalar or [C_out]) and rounded, plus the scalar
// zero point of the result, which is [N, C_out, ...]. All but x are constants.
inline constexpr Def<Value(Value x, Value weight, Value x_zero_point, Value weight_zero_point, Value bias,
                           Value scale, Value zero_point, Ints strides, Ints pad, Ints dilations,
                           int64_t groups)>
    conv_quantized{
        "conv_quantized",
        "x weight x_zero_point weight_zero_point bias? scale zero_point strides pad dilations groups",
        {Domain::mixed, detail::conv_quantized_type, nullptr, detail::expand_conv_quantized}};

// x [..., K] times the transpose of a blockwise weight [N, K] with scales [N, blocks], plus bias [N].
// With `round_x` the model allows x to be rounded to int8, block by block.
inline constexpr Def<Value(Value x, Value data, Value scale, Value offset, Value bias, bool round_x)>
    matmul_blockwise{
        "matmul_blockwise",
        "x data scale offset? bias? round_x",
        {Domain::mixed, detail::matmul_blockwise_type, nullptr, detail::expand_matmul_blockwise}};

constexpr bool is_byte(DType dtype) { return dtype == DType::int8 || dtype == DType::uint8; }
constexpr bool is_nibble(DType dtype) { return dtype == DType::int4 || dtype == DType::uint4; }

// The values of a quantised type, which has at most 16 bits.
struct QuantizedRange {
  int low, high;
};
constexpr QuantizedRange range_of(DType dtype) {
  const int count = 1 << bits_of(dtype);
  const bool is_signed = dtype == DType::int4 || dtype == DType::int8 || dtype == DType::int16;
  return is_signed ? QuantizedRange{-count / 2, count / 2 - 1} : QuantizedRange{0, count - 1};
}

// These two use elementwise ops, so scale and zero point may be any values that broadcast.
Value to_quantized(Value x, Value scale, Value zero_point, DType dtype);
Value centered(Value x, Value zero_point, DType dtype);  // x - zero_point, as `dtype`

Value widen_nibbles(Value x);  // a 4-bit constant as an 8-bit one; other values, also null, as they are
// What constexpr_blockwise_shift_scale gives, for targets before CoreML8. The weight takes 8 bits.
Value affine_weight(Value data, Value scale, Value offset);

}  // namespace coreml_ep::mil
