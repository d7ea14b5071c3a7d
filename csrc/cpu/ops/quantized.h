// The CPU back end's own ops on quantised tensors, and what passes and steps read from such tensors.
#pragma once

#include "cpu/kernels/quantization.h"
#include "cpu/step.h"

namespace coreml_ep::cpu {

// The parameters of a quantize or dequantize with one constant scale. Such an op can join a chain.
std::optional<Affine> affine_of(const Op& op);

// Element `index` of a tensor of fp32 or of 4- or 8-bit integers; 0 if there is no tensor.
inline float element_of(const void* data, DType dtype, int64_t index) {
  if (!data) return 0;
  if (dtype == DType::fp32) return static_cast<const float*>(data)[index];
  if (dtype == DType::int8) return static_cast<const int8_t*>(data)[index];
  const auto* bytes = static_cast<const uint8_t*>(data);
  if (dtype == DType::uint8) return bytes[index];
  const int sign = dtype == DType::int4 ? 8 : 0;
  return static_cast<float>(((bytes[index / 2] >> (index % 2 * 4) & 15) ^ sign) - sign);
}

// The transpose of a constant matrix, which may have 4-bit elements.
Value transpose_weight(Value matrix);

void look_up_type(const Op& op, mil::OutputTypes& out);
// table[x], for 256 bytes that the bits of x choose among.
inline constexpr mil::Def<Value(Value x, Value table)> look_up{
    "look_up", "x table", {mil::Domain::mixed, look_up_type}};

void gather_blockwise_type(const Op& op, mil::OutputTypes& out);
// gather(constexpr_blockwise_shift_scale(data, scale, offset), indices, 0), decoding only the chosen rows.
inline constexpr mil::Def<Value(Value data, Value scale, Value offset, Value indices)> gather_blockwise{
    "gather_blockwise", "data scale offset? indices", {mil::Domain::mixed, gather_blockwise_type}};

}  // namespace coreml_ep::cpu
