// XNNPACK's kernels clamp every result, which turns a NaN into a bound or an infinity. So the outputs whose
// window holds a NaN or an infinity are computed again.
#pragma once

#include "cpu/xnnpack/layer.h"

namespace coreml_ep::xnnpack {

// For an fp32 layer, with the arguments of PieceRuntime, after it has run. Finite input costs one pass over
// it.
void redo_non_finite(const Layer& layer, const Piece& piece, const float* filters, const float* input,
                     float* output);

}  // namespace coreml_ep::xnnpack
