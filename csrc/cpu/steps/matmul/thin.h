// Matrix products whose few columns would leave much of a vector empty; see kernels/thin.h.
// They are a Gemm with a `fold` above 1, whose right operand was packed and then folded.
#pragma once

#include "cpu/steps/matmul/gemm.h"

namespace coreml_ep::cpu {

// The best fold for n columns, when the left operand is read in runs of this length; 1 for none.
int64_t fold_for(int64_t run, int64_t n);
// pack_filters for each of `groups` matrices, folded. They stand packed_size(k, n) apart.
struct FilterLayout {
  int64_t groups, taps, k, n, fold;
  bool transposed = true;  // if not, each matrix is [k, n] and has one tap

  void pack(const float* filters, float* out) const;
  PackedWeight pack(const mil::ConstantRef& filters) const;  // once for all shapes
};

// The multiply-adds for each row, with those of empty lanes.
int64_t folded_size(int64_t k, int64_t n, int64_t fold);
void multiply_folded(const Gemm& gemm, const Block& block);

}  // namespace coreml_ep::cpu
