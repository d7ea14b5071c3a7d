// The inner loops of products with a weight of 4- or 8-bit unsigned integers that has a scale per block.
// A panel is as wide as lowp.h's. For each block it holds a row of scales, a row of offsets unless all are
// equal, and then rows of one 32-bit word per column, whose elements run along the summed axis.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/kernels/finish.h"

namespace coreml_ep::cpu {

struct BlockwiseFormat {
  int64_t bits, blocks, block_size;  // the size is a multiple of 8
  bool has_offsets;
  float offset;  // of every block, if they have none of their own
};

// What one block of a row of the left operand adds: factor * products - sum * the weight's offset.
struct BlockTerms {
  float factor, sum;
};

// out = finish(a · panel)
struct BlockwisePanel {
  BlockwiseFormat format;
  int64_t rows, columns;
  const std::byte* a;       // dense rows of floats, or of what `round` makes
  const BlockTerms* terms;  // [rows, blocks]
  const std::byte* b;
  Finish finish;  // its residual has the stride of `out`
  float* out;
  int64_t stride;
};

struct BlockwiseKernels {
  // Both describe `blocks` blocks of floats. `round` also makes int8 of each, even elements first in every 8.
  void (*sum)(const float* x, int64_t blocks, int64_t block_size, BlockTerms* terms);
  void (*round)(const float* x, int64_t blocks, int64_t block_size, BlockTerms* terms, std::byte* out);
  void (*multiply_floats)(const BlockwisePanel& product);
  void (*multiply_rounded)(const BlockwisePanel& product);  // for 4 bits
  // `depth` rows of a panel from row `first` on, both multiples of 8, as floats packed for
  // cpu/steps/matmul/gemm.h.
  void (*decode)(const BlockwiseFormat& format, const std::byte* b, int64_t columns, int64_t first,
                 int64_t depth, float* out);
};

}  // namespace coreml_ep::cpu
