// In place, a column that has been cleared holds a column of the row operations so far. So once a panel is
// cleared, one product with it applies the same operations to all other columns.
#include "cpu/kernels/inverse.h"

#include "cpu/kernels/simd.h"

namespace coreml_ep::cpu {
namespace {

template <class T>
class Elimination : Inversion<T> {
 public:
  explicit Elimination(const Inversion<T>& inversion) : Inversion<T>(inversion) {}

  void run() const {
    for (int64_t panel = 0; panel < size; panel += kInversePanel) {
      const int64_t depth = size - panel < kInversePanel ? size - panel : kInversePanel;
      for (int64_t k = panel; k < panel + depth; ++k) {
        choose_pivot(k);
        clear_column(k, panel);
      }
      if (stride > kInversePanel) update_other_columns(panel, depth);
    }
    undo_swaps();
  }

 private:
  using Inversion<T>::matrix, Inversion<T>::size, Inversion<T>::stride, Inversion<T>::pivot_rows,
      Inversion<T>::swaps;
  static constexpr hn::CappedTag<T, kInversePanel> kT{};
  using Vector = hn::Vec<hn::CappedTag<T, kInversePanel>>;
  static constexpr int64_t kWidth = hn::MaxLanes(kT), kVectors = kInversePanel / kWidth;

  T* row(int64_t i) const { return matrix + i * stride; }

  void choose_pivot(int64_t k) const {
    int64_t best = k;
    T largest = 0;
    for (int64_t i = k; i < size; ++i) {
      const T magnitude = hwy::ScalarAbs(row(i)[k]);
      if (magnitude > largest) {
        largest = magnitude;
        best = i;
      }
    }
    swaps[k] = best;
    for (int64_t j = 0; best != k && j < stride; j += kWidth) {
      const Vector moved = hn::LoadU(kT, row(k) + j);
      hn::StoreU(hn::LoadU(kT, row(best) + j), kT, row(k) + j);
      hn::StoreU(moved, kT, row(best) + j);
    }
  }

  // Within the panel only. Column k first becomes that of the identity.
  void clear_column(int64_t k, int64_t panel) const {
    const Vector column = hn::Set(kT, static_cast<T>(k - panel)), pivot = hn::Set(kT, row(k)[k]);
    const auto is_column = [&](int64_t v) { return hn::Eq(hn::Iota(kT, v * kWidth), column); };
    Vector scaled[kVectors];
    for (int64_t v = 0; v < kVectors; ++v) {
      T* at = row(k) + panel + v * kWidth;
      scaled[v] = hn::IfThenElse(is_column(v), hn::Set(kT, 1), hn::LoadU(kT, at)) / pivot;
      hn::StoreU(scaled[v], kT, at);
    }
    for (int64_t i = 0; i < size; ++i) {
      if (i == k) continue;
      const Vector factor = hn::Set(kT, row(i)[k]);
      T* at = row(i) + panel;
#pragma GCC unroll 8
      for (int64_t v = 0; v < kVectors; ++v, at += kWidth)
        hn::StoreU(hn::NegMulAdd(factor, scaled[v], hn::IfThenZeroElse(is_column(v), hn::LoadU(kT, at))), kT,
                   at);
    }
  }

  // The pivot rows are set aside and zeroed, and then every row adds them as its part of the panel says.
  void update_other_columns(int64_t panel, int64_t depth) const {
    for (int64_t l = 0; l < depth; ++l) {
      for (int64_t j = 0; j < stride; j += kWidth) {
        if (j >= panel && j < panel + kInversePanel) continue;
        hn::StoreU(hn::LoadU(kT, row(panel + l) + j), kT, pivot_rows + l * stride + j);
        hn::StoreU(hn::Zero(kT), kT, row(panel + l) + j);
      }
    }
    constexpr int64_t kRows = 8 / kVectors;  // eight sums hide the latency of a multiply-add
    int64_t i = 0;
    for (; i + kRows <= size; i += kRows) add_pivot_rows<kRows>(row(i), panel, depth);
    for (; i < size; ++i) add_pivot_rows<1>(row(i), panel, depth);
  }

  template <int64_t kRows>
  void add_pivot_rows(T* rows, int64_t panel, int64_t depth) const {
    const int64_t step = stride;
    for (int64_t j = 0; j < step; j += kInversePanel) {
      if (j == panel) continue;
      const auto place = [&](int64_t n) { return rows + n / kVectors * step + j + n % kVectors * kWidth; };
      Vector sums[kRows * kVectors];
#pragma GCC unroll 8
      for (int64_t n = 0; n < kRows * kVectors; ++n) sums[n] = hn::LoadU(kT, place(n));
      for (int64_t l = 0; l < depth; ++l) {
#pragma GCC unroll 8
        for (int64_t n = 0; n < kRows * kVectors; ++n) {
          sums[n] = hn::MulAdd(hn::Set(kT, rows[n / kVectors * step + panel + l]),
                               hn::LoadU(kT, pivot_rows + l * step + j + n % kVectors * kWidth), sums[n]);
        }
      }
#pragma GCC unroll 8
      for (int64_t n = 0; n < kRows * kVectors; ++n) hn::StoreU(sums[n], kT, place(n));
    }
  }

  // Swapping two rows of a matrix swaps two columns of its inverse.
  void undo_swaps() const {
    for (int64_t i = 0; i < size; ++i) {
      T* values = row(i);
      for (int64_t k = size - 1; k >= 0; --k) {
        const T moved = values[k];
        values[k] = values[swaps[k]];
        values[swaps[k]] = moved;
      }
    }
  }
};

template <class T>
void invert(const Inversion<T>& inversion) {
  Elimination<T>(inversion).run();
}

}  // namespace

template <>
const InverseKernels& table_for<InverseKernels, kIsa>() {
  static constexpr InverseKernels table{invert<float>, invert<double>};
  return table;
}

}  // namespace coreml_ep::cpu
