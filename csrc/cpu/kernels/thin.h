// The inner loop for products with too few columns to fill their vectors. Each column takes `fold` lanes,
// which sum neighbouring elements of a row and are added up at the end.
#pragma once

#include "cpu/kernels/gemm.h"

namespace coreml_ep::cpu {

inline constexpr int kMaxThinVectors = 3;

struct ThinKernels {
  // `fold` is 2, 4 or a vector's lanes, and divides the depth. b is [k / fold, columns, fold], with each row
  // padded to whole vectors. The residual has the result's stride.
  void (*multiply)(const PanelProduct& product, int64_t fold);
};

}  // namespace coreml_ep::cpu
