// The fp32 matrix product that other kernels build on: pack the right operand, then multiply, on this
// thread or on all. The left operand and the result are read and written in place, with any row stride.
#pragma once

#include "cpu/kernels/elementwise.h"
#include "cpu/kernels/finish.h"
#include "cpu/step.h"

namespace coreml_ep::cpu {

// Floats in a packed [k, n] matrix. The count keeps the next one aligned to a vector.
int64_t packed_size(int64_t k, int64_t n);

// Packs the [k, n] matrix `b` whose rows are `stride` apart; or, if `transposed`, whose columns are.
// `out` is aligned to 64 bytes, or follows another packed matrix.
void pack(const float* b, int64_t stride, bool transposed, int64_t k, int64_t n, float* out,
          const Threads& threads = {});

// Packs `n` filters of shape [k / taps, taps] so that the channels of each tap stand together.
void pack_filters(const float* filters, int64_t taps, int64_t k, int64_t n, float* out);

// The packed form of each [k, n] matrix of a constant in turn ([n, k] if `transposed`, which with `taps` are
// filters). It is made once for all shapes, and takes the place of the constant's raw bytes.
using PackedWeight = std::shared_ptr<const float>;
PackedWeight pack_constant(const mil::ConstantRef& constant, bool transposed, int64_t k, int64_t n,
                           int64_t taps = 1);
std::shared_ptr<float> allocate_weight(int64_t count);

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
  // For convolutions, in place of `a`: row i is `taps` runs of k / taps floats, and run t starts at
  // runs[t * m + i] + run_offset.
  const float* const* runs = nullptr;
  int64_t taps = 1, run_offset = 0;
  const float* padding = nullptr;  // the entry of `runs` that stands for zeros, which need not be multiplied
  int64_t b_stride = 0;   // if not 0, b is not packed but has this row stride, and n fills whole vectors
  int64_t fold = 1;       // see narrow.h
  bool streamed = false;  // b is probably not in this core's cache, so it is fetched ahead of its use
  std::span<const float> next_input = {};  // what this thread will probably multiply next
};

// These use no thread_scratch.
void multiply(const Gemm& gemm);
void multiply(const Gemm& gemm, const Threads& threads);

// A rectangle of the result. Its columns start at a multiple of panel_width().
struct Block {
  int64_t row, rows, column, columns;
};
int64_t panel_width();
void multiply(const Gemm& gemm, const Block& block);

// Cuts a result into blocks that suit the caches and keep `threads` busy, in the order that shares best.
class Blocking {
 public:
  // `row_floats` is what each further row adds to the floats that are read: k, unless rows overlap.
  Blocking(int64_t m, int64_t n, int64_t k, int64_t row_floats, int threads);
  int64_t count() const { return row_blocks_ * column_blocks_; }
  Block operator[](int64_t index) const;

 private:
  int64_t m_, n_, row_blocks_ = 1, column_blocks_ = 1;
  bool rows_first_ = true;
};

}  // namespace coreml_ep::cpu
