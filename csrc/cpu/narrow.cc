#include "cpu/narrow.h"

#include "cpu/isa.h"
#include "cpu/kernels/narrow.h"

namespace coreml_ep::cpu {

int64_t folded_size(int64_t k, int64_t n, int64_t fold) { return packed_size(k / fold, n * fold); }

int64_t fold_for(int64_t run, int64_t n) {
  const int64_t lanes = kernels<GemmKernels>().lanes;
  int64_t best = 1;
  for (const int64_t fold : {int64_t{2}, int64_t{4}, lanes}) {
    const bool fits = run % fold == 0 && n * fold <= kMaxNarrowVectors * lanes && n <= panel_width();
    if (fits && folded_size(run, n, fold) < folded_size(run, n, best)) best = fold;
  }
  return best;
}

void fold_packed(float* packed, int64_t k, int64_t n, int64_t fold) {
  if (fold == 1) return;
  const std::vector<float> plain(packed, packed + packed_size(k, n));
  const int64_t from = packed_size(1, n), to = packed_size(1, n * fold);
  std::fill_n(packed, plain.size(), 0.0F);
  for (int64_t i = 0; i < k; ++i) {
    for (int64_t j = 0; j < n; ++j) packed[i / fold * to + j * fold + i % fold] = plain[i * from + j];
  }
}

void multiply_folded(const Gemm& g, const Block& block) {
  float* c = g.c + block.row * g.c_stride;
  kernels<NarrowKernels>().multiply({.rows = block.rows,
                                     .columns = g.n,
                                     .a = g.runs ? nullptr : g.a + block.row * g.a_stride,
                                     .a_stride = g.a_stride,
                                     .runs = g.runs ? g.runs + block.row : nullptr,
                                     .runs_stride = g.m,
                                     .run_offset = g.run_offset,
                                     .taps = g.taps,
                                     .depth = g.k / g.taps,
                                     .b = g.b,
                                     .c = c,
                                     .c_stride = g.c_stride,
                                     .finish = g.epilogue.at(block.row, 0).in_registers()},
                                    g.fold);
  g.epilogue.afterwards(c, g.c_stride, block.rows, g.n);
}

}  // namespace coreml_ep::cpu
