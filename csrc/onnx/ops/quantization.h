// Conversions between floats and integers in ONNX's terms, as the most compact MIL that fits the operands.
#pragma once

#include "onnx/node.h"

namespace coreml_ep::onnx {

// How integers stand for real numbers. The zero point may be null.
struct Quantization {
  Value scale, zero_point;
  int64_t axis = 0;        // along which they vary, unless they have one element
  int64_t block_size = 0;  // elements per scale along that axis; with 0 the scale is a vector
};

Value quantize(Value x, const Quantization& how, DType dtype);
Value dequantize(Value x, const Quantization& how);  // in the scale's type; a weight stays compressed

// The product of two 8-bit tensors as real numbers. The zero points and the bias may be null.
Value multiply_to_float(Value x, Value y, Value x_scale, Value y_scale, Value x_zero, Value y_zero,
                        Value bias);

}  // namespace coreml_ep::onnx
