// The fp32 matrix product (GEMM) that engines and steps build on. The right operand is packed by
// float_weight.h. The left operand and the result are read and written in place, with any row stride.
#pragma once

#include "cpu/kernels/elementwise.h"
#include "cpu/kernels/finish.h"
#include "cpu/steps/matmul/float_weight.h"

namespace coreml_ep::cpu {

// result = activation(alpha * scale * product + bias + residual)
struct Epilogue {
  float alpha = 1;
  const float* scale = nullptr;     // one for each column
  const float* bias = nullptr;      // one for each column
  const float* residual = nullptr;  // may be the result itself, to accumulate
  int64_t residual_stride = 0;
  Activation activation = {};

  // The same for the part of the result that starts here.
  Epilogue at(int64_t row, int64_t column) const {
    return {alpha,
            scale ? scale + column : nullptr,
            bias ? bias + column : nullptr,
            residual ? residual + row * residual_stride + column : nullptr,
            residual_stride,
            activation};
  }
  // For one slice of a deep sum. Later slices add to the result so far, and only the last is activated.
  Epilogue for_slice(bool first, bool last, const float* result, int64_t stride) const {
    const Activation after = last ? activation : Activation();
    return first ? Epilogue{alpha, scale, bias, residual, residual_stride, after}
                 : Epilogue{alpha, scale, nullptr, result, stride, after};
  }
  // A kernel does this part in registers, and the rest on a block of the result that is still in cache.
  Finish in_registers() const {
    const bool clips = activation.kind == Activation::Kind::clip;
    const float low = clips ? activation.alpha : activation.kind == Activation::Kind::relu ? 0 : -kUnbounded;
    return {alpha, scale, bias, residual, low, clips ? activation.beta : kUnbounded};
  }
  void afterwards(float* result, int64_t stride, int64_t rows, int64_t columns) const;
};

// c[m, n] = epilogue(a[m, k] · b[k, n]). Any size may be 0.
struct Gemm {
  int64_t m = 0, n = 0, k = 0;
  const float* a = nullptr;
  int64_t a_stride = 0;
  const float* b = nullptr;  // packed, with this k and n
  float* c = nullptr;
  int64_t c_stride = 0;
  Epilogue epilogue = {};
  // For indirect convolution, in place of `a`: row i is `taps` runs of k / taps floats, and run t starts at
  // runs[t * m + i] + run_offset.
  const float* const* runs = nullptr;
  int64_t taps = 1, run_offset = 0;
  const float* padding = nullptr;  // the entry of `runs` that stands for zeros, which need not be multiplied
  int64_t b_stride = 0;   // if not 0, b is not packed but has this row stride, and n fills whole vectors
  int64_t fold = 1;       // see fold_for
  bool streamed = false;  // b is probably not in this core's cache, so it is fetched ahead of its use
  int64_t slice_depth = kSliceDepth;       // terms that are summed before they join the result
  std::span<const float> next_input = {};  // what this thread will probably multiply next
};

// These use no thread_scratch.
void multiply(const Gemm& gemm);
void multiply(const Gemm& gemm, const Threads& threads);
void multiply(const Gemm& gemm, const Block& block);

}  // namespace coreml_ep::cpu
