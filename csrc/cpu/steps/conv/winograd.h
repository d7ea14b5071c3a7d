// Convolution with fewer multiplications: tiles of the input are transformed, multiplied with transformed
// weights plane by plane, and transformed back. It serves 3×3, 5×5 and kernels along the last axis alone.
#pragma once

#include "cpu/step.h"

namespace coreml_ep::cpu {

// The step for a conv_last, unless multiplying directly is expected to be faster.
std::optional<Step> winograd(const Op& op);

}  // namespace coreml_ep::cpu
