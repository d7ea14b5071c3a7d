#include "cpu/steps/matmul/float_weight.h"

#include "cpu/kernels/thin.h"
#include "cpu/machine/isa.h"

namespace coreml_ep::cpu {
namespace {

// The packed row that holds element `i` of a raw filter.
int64_t row_of(const FloatLayout& l, int64_t i) {
  return l.taps == 1 ? i : i % l.taps * (l.k / l.taps) + i / l.taps;
}

// Calls visit(raw index, packed index) for every element of one matrix.
template <class Visit>
void for_elements(const FloatLayout& l, const Visit& visit) {
  for (int64_t first = 0; first < l.n; first += panel_width()) {
    const int64_t columns = std::min(panel_width(), l.n - first), width = padded_columns(columns * l.fold);
    for (int64_t i = 0; i < l.k; ++i) {
      const int64_t row = row_of(l, i), start = first * l.k + row / l.fold * width + row % l.fold;
      for (int64_t j = 0; j < columns; ++j)
        visit(l.transposed ? (first + j) * l.k + i : i * l.n + first + j, start + j * l.fold);
    }
  }
}

void pack_filters(const FloatLayout& l, const float* filters, float* out) {
  auto* panel = reinterpret_cast<float*>(thread_scratch(l.k * panel_width() * sizeof(float)));
  for (int64_t first = 0; first < l.n; first += panel_width()) {
    const int64_t columns = std::min(panel_width(), l.n - first), width = padded_columns(columns);
    pack_panels(filters + first * l.k, l.k, /*transposed=*/true, l.k, columns, panel);
    for (int64_t i = 0; i < l.k; ++i)
      std::copy_n(panel + i * width, width, out + first * l.k + row_of(l, i) * width);
  }
}

}  // namespace

int64_t fold_for(int64_t run, int64_t n) {
  const int64_t lanes = kernels<GemmKernels>().lanes;
  int64_t best = 1;
  for (const int64_t fold : {int64_t{2}, int64_t{4}, lanes}) {
    const bool fits = run % fold == 0 && n * fold <= kMaxThinVectors * lanes && n <= panel_width();
    if (fits && packed_size(run, n, fold) < packed_size(run, n, best)) best = fold;
  }
  return best;
}

void pack_panels(const float* b, int64_t stride, bool transposed, int64_t k, int64_t n, float* out,
                 const Threads& threads) {
  const int64_t panel = panel_width(), k_stride = transposed ? 1 : stride, n_stride = transposed ? stride : 1;
  const auto pack = kernels<GemmKernels>().pack;
  threads.for_ranges(mil::ceil_div(n, panel), 2 * k * panel, [&](int64_t begin, int64_t end) {
    for (int64_t first = begin * panel; first < end * panel; first += panel)
      pack(b + first * n_stride, k_stride, n_stride, k, std::min(panel, n - first), out + first * k);
  });
}

void FloatLayout::pack(const RawWeight& raw, void* out, const Threads& threads) const {
  for (int64_t i = 0; i < matrices; ++i) {
    const float* from = static_cast<const float*>(raw.data) + i * k * n;
    float* to = static_cast<float*>(out) + i * packed_size(k, n);
    if (fold > 1) {
      std::fill_n(to, packed_size(k, n), 0.0F);
      for_elements(*this, [=](int64_t source, int64_t target) { to[target] = from[source]; });
    } else if (taps > 1) {
      pack_filters(*this, from, to);
    } else {
      pack_panels(from, transposed ? k : n, transposed, k, n, to, threads);
    }
  }
}

void FloatLayout::unpack(const void* packed, void* raw) const {
  for (int64_t i = 0; i < matrices; ++i) {
    const float* from = static_cast<const float*>(packed) + i * packed_size(k, n);
    float* to = static_cast<float*>(raw) + i * k * n;
    for_elements(*this, [=](int64_t target, int64_t source) { to[target] = from[source]; });
  }
}

}  // namespace coreml_ep::cpu
