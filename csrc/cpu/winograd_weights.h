// The weights of a fast convolution: each filter's values at the points of kernels/winograd.h.
#pragma once

#include "cpu/gemm.h"

namespace coreml_ep::cpu {

// One packed and folded [C_in, C_out] matrix for each plane, for tiles of `inputs` positions along an axis.
// `weight` is a constant [C_out, C_in, ...]. The result is made once for all shapes.
PackedWeight transformed_weight(Value weight, int inputs, bool square, int64_t fold);

}  // namespace coreml_ep::cpu
