// The inner loops of every fp32 matrix product and dense convolution. cpu/gemm.h blocks and threads them.
// The right operand is packed in panels: `panel` columns wide, row after row, the last one padded to `lanes`.
#pragma once

#include <cstdint>

namespace coreml_ep::cpu {

// c = clamp(alpha * scale * (a · b) + bias + residual) for one panel of b.
struct PanelProduct {
  int64_t rows, columns;
  // Row i of the left operand is `taps` runs of `depth` floats. Run t starts at a + tap_offsets[t] +
  // row_offsets[i], or + i * a_stride if there are no row offsets.
  const float* a;
  int64_t a_stride;
  const int64_t* row_offsets;
  const int64_t* tap_offsets;
  int64_t taps, depth;
  const float* b;
  float* c;
  int64_t c_stride;
  float alpha;
  const float *scale, *bias, *residual;  // each may be null
  int64_t residual_stride;
  bool clamp;
  float low, high;
  const float* upcoming;  // as many floats as this part of b has are fetched from here meanwhile; or null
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
