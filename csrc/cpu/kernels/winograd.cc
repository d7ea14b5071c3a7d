// The transforms are written out for each length, so that their zeros and symmetries cost nothing.
#include "cpu/kernels/winograd.h"

#include "cpu/kernels/finisher.h"

namespace coreml_ep::cpu {
namespace {

constexpr float kA = kNearPoint, kB = kFarPoint;

HWY_INLINE Vec plus(Vec x, float factor, Vec y) { return hn::MulAdd(splat(factor), y, x); }
HWY_INLINE Vec minus(Vec x, float factor, Vec y) { return hn::NegMulAdd(splat(factor), y, x); }

// Cosines and sines at the multiples of a turn / kOrder, from their series.
template <int kOrder>
struct Circle {
  float cos[kOrder]{}, sin[kOrder]{};

  constexpr Circle() {
    for (int i = 0; i < kOrder; ++i) {
      double sums[4]{}, term = 1;
      for (int n = 0; n < 48; term *= 6.283185307179586 * i / kOrder / ++n) sums[n % 4] += term;
      cos[i] = static_cast<float>(sums[0] - sums[2]);
      sin[i] = static_cast<float>(sums[1] - sums[3]);
    }
  }
};

// `evaluate` calls put(plane, value) for the inputs get(0), get(1) and so on.
// `interpolate` calls put(output, value) for the planes get(0), get(1) and so on, until that returns false.
// It leaves out the last plane, which adds to the last output alone.
template <int kInputs>
struct Points {
  static constexpr int kOrder = kInputs - 2, kHalf = kOrder / 2, kQuarter = kOrder / 4;
  static constexpr Circle<kOrder> kCircle{};

  // A real Fourier transform of the inner inputs. The points k and kHalf - k share their even and odd terms.
  template <class Get, class Put>
  static HWY_INLINE void evaluate(const Get& get, const Put& put) {
    Vec sums[kHalf + 1], differences[kHalf];
    sums[0] = get(kOrder);
    sums[kHalf] = get(kHalf);
    put(0, sums[0] - get(0));
    put(products_for(kInputs) - 1, get(kOrder + 1) - get(1));
    unroll<kHalf - 1>([&](int i) COREML_EP_INLINE {
      const Vec low = get(i + 1), high = get(kOrder - i - 1);
      sums[i + 1] = low + high;
      differences[i + 1] = low - high;
    });
    const auto put_complex = [&](int k, Vec re, Vec im) COREML_EP_INLINE {
      put(3 * k, re + im);
      put(3 * k + 1, re);
      put(3 * k + 2, im);
    };
    unroll<kQuarter + 1>([&](int k) COREML_EP_INLINE {
      Vec re[2] = {sums[0], splat(0)}, im[2] = {splat(0), splat(0)};
      unroll<kHalf>([&](int i) COREML_EP_INLINE {
        const int j = i + 1, angle = j * k % kOrder;
        if (angle % kHalf != kQuarter) re[j % 2] = plus(re[j % 2], kCircle.cos[angle], sums[j]);
        if (angle % kHalf != 0) im[j % 2] = plus(im[j % 2], kCircle.sin[angle], differences[j % kHalf]);
      });
      if (k == 0) {
        put(1, re[0] + re[1]);
        put(2, re[0] - re[1]);
        return;
      }
      put_complex(k, re[0] + re[1], im[0] + im[1]);
      if (k < kQuarter) put_complex(kHalf - k, re[0] - re[1], im[1] - im[0]);
    });
  }

  template <class Get, class Put>
  static HWY_INLINE void interpolate(const Get& get, const Put& put) {
    Vec re[2][kQuarter + 1], im[2][kQuarter + 1];  // for even and for odd outputs
    re[0][0] = get(1) + get(2);
    re[1][0] = get(1) - get(2);
    unroll<kQuarter>([&](int i) COREML_EP_INLINE {
      const int k = i + 1, mirror = kHalf - k;
      const Vec u = get(3 * k) + get(3 * k + 2), v = get(3 * k) + get(3 * k + 1);
      const Vec mirror_u = get(3 * mirror) + get(3 * mirror + 2),
                mirror_v = get(3 * mirror) + get(3 * mirror + 1);
      re[0][k] = k == mirror ? u : u + mirror_u;
      im[1][k] = k == mirror ? v : v + mirror_v;
      re[1][k] = u - mirror_u;
      im[0][k] = v - mirror_v;
    });
    bool wanted = true;
    unroll<kInputs - 1>([&](int i) COREML_EP_INLINE {
      if (!wanted) return;
      Vec y = i == 0 ? re[0][0] + get(0) : re[i % 2][0];
      unroll<kQuarter>([&](int j) COREML_EP_INLINE {
        const int k = j + 1, angle = i * k % kOrder;
        if (angle % kHalf != kQuarter) y = plus(y, kCircle.cos[angle], re[i % 2][k]);
        if (angle % kHalf != 0) y = plus(y, kCircle.sin[angle], im[i % 2][k]);
      });
      wanted = put(i, y);
    });
  }
};

template <>
struct Points<4> {
  template <class Get, class Put>
  static HWY_INLINE void evaluate(const Get& get, const Put& put) {
    const Vec d1 = get(1), d2 = get(2);
    put(0, d2 - get(0));
    put(1, d2 + d1);
    put(2, d2 - d1);
    put(3, get(3) - d1);
  }

  template <class Get, class Put>
  static HWY_INLINE void interpolate(const Get& get, const Put& put) {
    const Vec m1 = get(1), m2 = get(2);
    put(0, get(0) + m1 + m2) && put(1, m1 - m2);
  }
};

template <>
struct Points<6> {
  template <class Get, class Put>
  static HWY_INLINE void evaluate(const Get& get, const Put& put) {
    const Vec d1 = get(1), d2 = get(2), d3 = get(3), d4 = get(4);
    const Vec even_a = minus(d4, kB * kB, d2), odd_a = minus(d3, kB * kB, d1);
    const Vec even_b = minus(d4, kA * kA, d2), odd_b = minus(d3, kA * kA, d1);
    put(0, minus(even_a, kA * kA, minus(d2, kB * kB, get(0))));
    put(1, plus(even_a, kA, odd_a));
    put(2, minus(even_a, kA, odd_a));
    put(3, plus(even_b, kB, odd_b));
    put(4, minus(even_b, kB, odd_b));
    put(5, minus(minus(get(5), kB * kB, d3), kA * kA, odd_a));
  }

  template <class Get, class Put>
  static HWY_INLINE void interpolate(const Get& get, const Put& put) {
    const Vec m1 = get(1), m2 = get(2), m3 = get(3), m4 = get(4);
    const Vec even_a = m1 + m2, odd_a = m1 - m2, even_b = m3 + m4, odd_b = m3 - m4;
    put(0, get(0) + even_a + even_b) && put(1, plus(odd_a * splat(kA), kB, odd_b)) &&
        put(2, plus(even_a * splat(kA * kA), kB * kB, even_b)) &&
        put(3, plus(odd_a * splat(kA * kA * kA), kB * kB * kB, odd_b)) &&
        put(4, plus(even_a * splat(kA * kA * kA * kA), kB * kB * kB * kB, even_b));
  }
};

// The first `wanted` of `outputs`.
template <int kInputs, class Get, class Put>
HWY_INLINE void interpolate(int64_t outputs, int64_t wanted, const Get& get, const Put& put) {
  Points<kInputs>::interpolate(get, [&](int i, Vec y) COREML_EP_INLINE {
    put(i, i + 1 == outputs ? y + get(products_for(kInputs) - 1) : y);
    return i + 1 < wanted;
  });
}

// One vector of channels. An inner tile meets no padding.
template <int kInputs, bool kSquare, bool kInner>
HWY_INLINE void forward_vector(const Tile& tile, const float* x, int64_t count, float* planes) {
  const auto evaluate_row = [&](int i, const auto& put) COREML_EP_INLINE {
    const auto get = [&](int j) COREML_EP_INLINE {
      const bool inside = kInner || (i >= tile.top && i < tile.bottom && j >= tile.left && j < tile.right);
      const float* from = x + tile.origin + i * tile.row_step + j * tile.column_step;
      if (kInner && j >= 2) __builtin_prefetch(from + tile.ahead, 0, 2);
      return inside ? load(from, count) : splat(0);
    };
    Points<kInputs>::evaluate(get, put);
  };
  const auto put = [&](int plane, Vec v) COREML_EP_INLINE { store(v, planes + plane * tile.plane_step); };
  if constexpr (kSquare) {
    Vec half[kInputs][kInputs];
    unroll<kInputs>([&](int i) COREML_EP_INLINE {
      evaluate_row(i, [&](int j, Vec v) COREML_EP_INLINE { half[i][j] = v; });
    });
    unroll<kInputs>([&](int j) COREML_EP_INLINE {
      Points<kInputs>::evaluate([&](int i) COREML_EP_INLINE { return half[i][j]; },
                                [&](int i, Vec v) COREML_EP_INLINE { put(i * kInputs + j, v); });
    });
  } else {
    evaluate_row(0, put);
  }
}

template <int kInputs, bool kSquare>
void forward(const Tile& tile, const float* x, float* planes) {
  int64_t c = 0;
  if (tile.right - tile.left == kInputs && (!kSquare || tile.bottom - tile.top == kInputs)) {
    for (; c + kLanes <= tile.channels; c += kLanes)
      forward_vector<kInputs, kSquare, true>(tile, x + c, kLanes, planes + c);
  }
  for (; c < tile.channels; c += kLanes)
    forward_vector<kInputs, kSquare, false>(tile, x + c, tile.channels - c, planes + c);
}

// The outputs of a square are known when it is compiled, since its half-way values must stay in registers.
template <int kInputs, int kOutputs>
HWY_INLINE void backward_square(const Tile& tile, const float* planes, const Finisher& finisher) {
  Vec half[kInputs - 1][kInputs];
  unroll<kInputs>([&](int j) COREML_EP_INLINE {
    interpolate<kInputs>(
        kOutputs, kOutputs,
        [&](int i) COREML_EP_INLINE { return load(planes + (i * kInputs + j) * tile.plane_step); },
        [&](int i, Vec v) COREML_EP_INLINE { half[i][j] = v; });
  });
  unroll<kOutputs>([&](int i) COREML_EP_INLINE {
    if (i >= tile.bottom) return;
    interpolate<kInputs>(
        kOutputs, kOutputs, [&](int j) COREML_EP_INLINE { return half[i][j]; },
        [&](int j, Vec v) COREML_EP_INLINE {
          const int64_t offset = tile.origin + i * tile.row_step + j * tile.column_step;
          finisher.fetch(offset + tile.ahead);
          if (j < tile.right) finisher.put(v, offset);
        });
  });
}

template <int kInputs, bool kSquare>
void backward(const Tile& tile, int64_t outputs, const float* planes, const Finish& finish, float* y) {
  for (int64_t c = 0; c < tile.channels; c += kLanes, planes += kLanes) {
    const Finisher finisher(finish, y, c, tile.channels - c);
    if constexpr (kSquare) {
      outputs == 2 ? backward_square<kInputs, 2>(tile, planes, finisher)
                   : backward_square<kInputs, kInputs - 2>(tile, planes, finisher);
    } else {
      interpolate<kInputs>(
          outputs, tile.right,
          [&](int plane) COREML_EP_INLINE { return load(planes + plane * tile.plane_step); },
          [&](int j, Vec v) COREML_EP_INLINE {
            finisher.fetch(tile.origin + j * tile.column_step + tile.ahead);
            finisher.put(v, tile.origin + j * tile.column_step);
          });
    }
  }
}

template <int kInputs, bool kSquare = false>
constexpr TileTransforms kTransforms{kInputs, forward<kInputs, kSquare>, backward<kInputs, kSquare>};

}  // namespace

template <>
const WinogradKernels& table_for<WinogradKernels, kIsa>() {
  static constexpr WinogradKernels table{
      {kTransforms<4, true>, kTransforms<6, true>},
      {kTransforms<6>, kTransforms<10>, kTransforms<14>, kTransforms<18>, kTransforms<26>}};
  return table;
}

}  // namespace coreml_ep::cpu
