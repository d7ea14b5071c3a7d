// A tile has as many rows as the registers allow. A short last one repeats its last row.
#include "cpu/kernels/thin.h"

#include "cpu/kernels/finisher.h"

namespace coreml_ep::cpu {
namespace {

// kFold floats, repeated over a vector.
template <int kFold>
HWY_INLINE Vec repeated(const float* x) {
  if constexpr (kFold == kLanes) {
    return load(x);
  } else if constexpr (kFold == 4) {
    return hn::LoadDup128(kF, x);
  } else {
    double pair = 0;
    hwy::CopyBytes<sizeof(pair)>(x, &pair);
    return hn::BitCast(kF, hn::Set(hn::Repartition<double, Floats>(), pair));
  }
}

// Adds up each kFold neighbouring lanes, which leaves the sums at the front.
template <int kFold, int kCount, int kVectors>
HWY_INLINE void unfold(Vec (&sums)[kVectors]) {
  unroll<(kCount + 1) / 2>([&](int v) COREML_EP_INLINE {
    const Vec low = sums[2 * v], high = sums[HWY_MIN(2 * v + 1, kCount - 1)];
    sums[v] = hn::ConcatEven(kF, high, low) + hn::ConcatOdd(kF, high, low);
  });
  if constexpr (kFold > 2) unfold<kFold / 2, (kCount + 1) / 2>(sums);
}

// `p` is a copy, so that the compiler knows that no store changes it.
template <int kFold, int kVectors>
HWY_NOINLINE void multiply_with(const PanelProduct p) {
  constexpr int kRows = HWY_MIN(8, (kRegisters - 1) / kVectors - 1);
  const int64_t first = p.runs ? p.run_offset : 0;
  for (int64_t row = 0; row < p.rows; row += kRows) {
    Vec sums[kRows][kVectors];
    unroll<kRows>([&](int r) COREML_EP_INLINE {
      unroll<kVectors>([&](int v) COREML_EP_INLINE { sums[r][v] = splat(0); });
    });
    const float* b = p.b;
    const int64_t last = p.rows - 1 - row;
    for (int64_t tap = 0; tap < p.taps; ++tap) {
      const float* rows[kRows];
      if (p.runs && last >= kRows - 1) {
        const float* const* runs = p.runs + tap * p.runs_stride + row;
        unroll<kRows>([&](int r) COREML_EP_INLINE { rows[r] = runs[r]; });
      } else {
        unroll<kRows>([&](int r) COREML_EP_INLINE {
          const int64_t i = row + HWY_MIN(r, last);
          rows[r] = p.runs ? p.runs[tap * p.runs_stride + i] : p.a + i * p.a_stride;
        });
      }
      for (int64_t k = first; k < first + p.depth; k += kFold, b += kVectors * kLanes) {
        Vec weights[kVectors];
        unroll<kVectors>([&](int v) COREML_EP_INLINE { weights[v] = load(b + v * kLanes); });
        unroll<kRows>([&](int r) COREML_EP_INLINE {
          const Vec x = repeated<kFold>(rows[r] + k);
          unroll<kVectors>([&](int v)
                               COREML_EP_INLINE { sums[r][v] = hn::MulAdd(x, weights[v], sums[r][v]); });
        });
      }
    }
    unroll<kRows>([&](int r) COREML_EP_INLINE { unfold<kFold, kVectors>(sums[r]); });
    unroll<(kVectors + kFold - 1) / kFold>([&](int v) COREML_EP_INLINE {
      const Finisher finisher(p.finish, p.c, v * kLanes, p.columns - v * kLanes);
      unroll<kRows>([&](int r) COREML_EP_INLINE {
        if (row + r < p.rows) finisher.put(sums[r][v], (row + r) * p.c_stride);
      });
    });
  }
}

template <int kFold, int kVectors = kMaxThinVectors>
void multiply_folded(const PanelProduct& p) {
  if constexpr (kVectors > 1) {
    if (p.columns * kFold <= (kVectors - 1) * kLanes) return multiply_folded<kFold, kVectors - 1>(p);
  }
  multiply_with<kFold, kVectors>(p);
}

void multiply(const PanelProduct& p, int64_t fold) {
  fold == 2 ? multiply_folded<2>(p) : fold == 4 ? multiply_folded<4>(p) : multiply_folded<kLanes>(p);
}

}  // namespace

template <>
const ThinKernels& table_for<ThinKernels, kIsa>() {
  static constexpr ThinKernels table{multiply};
  return table;
}

}  // namespace coreml_ep::cpu
