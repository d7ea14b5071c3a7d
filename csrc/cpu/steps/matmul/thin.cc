#include "cpu/steps/matmul/thin.h"

#include "cpu/kernels/thin.h"
#include "cpu/machine/isa.h"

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

void FilterLayout::pack(const float* filters, float* out) const {
  const int64_t size = packed_size(k, n), width = packed_size(1, n * fold), channels = k / taps;
  for (int64_t group = 0; group < groups; ++group, filters += n * k, out += size) {
    if (fold == 1) {
      transposed ? pack_filters(filters, taps, k, n, out) : cpu::pack(filters, n, false, k, n, out);
      continue;
    }
    std::fill_n(out, size, 0.0F);
    for (int64_t i = 0; i < k; ++i) {
      const float* from = filters + (transposed ? i % channels * taps + i / channels : i * n);
      float* row = out + i / fold * width + i % fold;
      for (int64_t j = 0; j < n; ++j) row[j * fold] = from[transposed ? j * k : j];
    }
  }
}

PackedWeight FilterLayout::pack(const mil::ConstantRef& filters) const {
  if (fold == 1) return pack_constant(filters, transposed, k, n, taps);
  const mil::Key key("folded filters", taps, k, n, fold, transposed);
  return filters->derived<float>(key, [&] {
    auto packed = allocate_weight(groups * packed_size(k, n));
    pack(reinterpret_cast<const float*>(filters->bytes().get()), packed.get());
    return packed;
  });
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
