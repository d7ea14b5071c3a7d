// The layouts of QMoE's weights that ONNX Runtime's CPU kernel shares with its GPU kernels. Each becomes the
// plain integers that a blockwise product reads.
#pragma once

#include "onnx/node.h"

namespace coreml_ep::onnx {

// Each takes the bytes of a matrix of `shape`, and gives its elements as `unpack` would.
Value unpack_three_bits(Value packed, const Shape& shape);
Value unpack_gpu_tiles(Value packed, int64_t bits, const Shape& shape);  // of 2 or 4 bits

// 4-bit floats (E2M1) are multiples of a half. These are the multiples plus 128, as uint8.
Value unpack_fp4_as_halves(Value packed, const Shape& shape);

}  // namespace coreml_ep::onnx
