// The right operand of an fp32 product, packed into the panels of kernels/gemm.h or kernels/thin.h.
#pragma once

#include "cpu/steps/matmul/blocking.h"
#include "cpu/steps/matmul/packing.h"

namespace coreml_ep::cpu {

// Floats in a packed [k, n] matrix, and so the multiply-adds for each row, with those of empty lanes.
inline int64_t packed_size(int64_t k, int64_t n, int64_t fold = 1) {
  return k / fold * padded_columns(n * fold);
}

// A thin matrix has too few columns to fill its vectors, so `fold` rows share each packed one.
// This is the best fold for n columns if the left operand is read in runs of this length, or 1 for none.
int64_t fold_for(int64_t run, int64_t n);

// Packs the [k, n] matrix `b` whose rows are `stride` apart; or, if `transposed`, whose columns are.
// `out` is aligned to 64 bytes, or follows another packed matrix.
void pack_panels(const float* b, int64_t stride, bool transposed, int64_t k, int64_t n, float* out,
                 const Threads& threads = {});

// Matrices of [k, n]. Packed, they stand packed_size(k, n) apart.
struct FloatLayout {
  int64_t matrices = 1, k, n;
  bool transposed = false;  // each raw matrix is [n, k]
  int64_t taps = 1;         // raw filters are [n, k / taps, taps]; packed, each tap's channels stand together
  int64_t fold = 1;

  mil::Key key() const { return mil::Key("fp32 panels", k, n, transposed, taps, fold); }
  size_t bytes() const { return matrices * packed_size(k, n) * sizeof(float); }
  void pack(const RawWeight& raw, void* out, const Threads& threads) const;
  static bool is_lossless() { return true; }
  void unpack(const void* packed, void* raw) const;
};

}  // namespace coreml_ep::cpu
