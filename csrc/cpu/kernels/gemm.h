// The inner loops of every fp32 matrix product and dense convolution. cpu/steps/matmul/gemm.h blocks and
// threads them. The right operand is packed in panels: `panel` columns wide, row after row, the last one
// padded to `lanes`.
#pragma once

#include <cstdint>

#include "cpu/kernels/finish.h"

namespace coreml_ep::cpu {

// c = finish(a · b) for one panel of b.
struct PanelProduct {
  int64_t rows, columns;
  // Row i of the left operand is `depth` floats at a + i * a_stride. If there are `runs`, it is `taps` such
  // runs, and run t starts at runs[t * runs_stride + i] + run_offset.
  const float* a;
  int64_t a_stride;
  const float* const* runs;
  int64_t runs_stride, run_offset;
  const float* padding;  // a run of zeros, as `runs` names it; a tile skips a tap that has no other
  int64_t taps, depth;
  const float* b;  // its rows are read in whole vectors
  int64_t b_stride;
  float* c;
  int64_t c_stride;
  Finish finish;
  int64_t residual_stride;
  const float* upcoming;  // this many floats are fetched into the second-level cache meanwhile
  int64_t upcoming_count;
};

struct GemmKernels {
  int64_t lanes, panel;
  int64_t tile_rows;  // of a full panel
  void (*multiply)(const PanelProduct& product);
  // One panel from b[k * k_stride + n * n_stride], where one of the strides is 1.
  void (*pack)(const float* b, int64_t k_stride, int64_t n_stride, int64_t depth, int64_t columns,
               float* out);
  // out[i * out_step] += weight * x[i * x_step]
  void (*add_scaled)(float weight, const float* x, int64_t x_step, float* out, int64_t out_step,
                     int64_t count);
};

}  // namespace coreml_ep::cpu
