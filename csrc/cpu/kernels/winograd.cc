// The matrices of cpu/bilinear.cc for 3 taps, written out so that their zeros and symmetries cost nothing.
#include "cpu/kernels/winograd.h"

#include "cpu/kernels/finisher.h"

namespace coreml_ep::cpu {
namespace {

constexpr float kA = kNearPoint, kB = kFarPoint;

HWY_INLINE Vec plus(Vec x, float factor, Vec y) { return hn::MulAdd(splat(factor), y, x); }
HWY_INLINE Vec minus(Vec x, float factor, Vec y) { return hn::NegMulAdd(splat(factor), y, x); }

HWY_INLINE void spread(const Vec (&d)[4], Vec (&t)[4]) {
  t[0] = d[2] - d[0];
  t[1] = d[2] + d[1];
  t[2] = d[2] - d[1];
  t[3] = d[3] - d[1];
}

HWY_INLINE void spread(const Vec (&d)[6], Vec (&t)[6]) {
  const Vec even_a = minus(d[4], kB * kB, d[2]), odd_a = minus(d[3], kB * kB, d[1]);
  const Vec even_b = minus(d[4], kA * kA, d[2]), odd_b = minus(d[3], kA * kA, d[1]);
  t[0] = minus(even_a, kA * kA, minus(d[2], kB * kB, d[0]));
  t[1] = plus(even_a, kA, odd_a);
  t[2] = minus(even_a, kA, odd_a);
  t[3] = plus(even_b, kB, odd_b);
  t[4] = minus(even_b, kB, odd_b);
  t[5] = minus(minus(d[5], kB * kB, d[3]), kA * kA, odd_a);
}

HWY_INLINE void gather(const Vec (&m)[4], Vec (&y)[2]) {
  y[0] = m[0] + m[1] + m[2];
  y[1] = m[1] - m[2] + m[3];
}

HWY_INLINE void gather(const Vec (&m)[6], Vec (&y)[4]) {
  const Vec even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
  y[0] = m[0] + even_a + even_b;
  y[1] = plus(odd_a * splat(kA), kB, odd_b);
  y[2] = plus(even_a * splat(kA * kA), kB * kB, even_b);
  y[3] = plus(plus(m[5], kA * kA * kA, odd_a), kB * kB * kB, odd_b);
}

template <int kSide, bool kInner>
HWY_INLINE void forward_vector(const SquareTile& tile, const float* x, int64_t count, float* planes,
                               int64_t plane_step) {
  Vec half[kSide][kSide], in[kSide], out[kSide];
  unroll<kSide>([&](int i) COREML_EP_INLINE {
    unroll<kSide>([&](int j) COREML_EP_INLINE {
      const bool inside = kInner || (i >= tile.top && i < tile.bottom && j >= tile.left && j < tile.right);
      in[j] = inside ? load(x + tile.origin + i * tile.row_step + j * tile.column_step, count) : splat(0);
    });
    spread(in, out);
    unroll<kSide>([&](int j) COREML_EP_INLINE { half[j][i] = out[j]; });
  });
  unroll<kSide>([&](int j) COREML_EP_INLINE {
    spread(half[j], out);
    unroll<kSide>([&](int i) COREML_EP_INLINE { store(out[i], planes + (i * kSide + j) * plane_step); });
  });
}

template <int kSide>
void forward(const SquareTile& given, const float* x, float* planes, int64_t plane_step) {
  const SquareTile tile = given;  // no store can change a copy
  int64_t c = 0;
  if (tile.bottom - tile.top == kSide && tile.right - tile.left == kSide) {
    for (; c + kLanes <= tile.channels; c += kLanes)
      forward_vector<kSide, true>(tile, x + c, kLanes, planes + c, plane_step);
  }
  for (; c < tile.channels; c += kLanes)
    forward_vector<kSide, false>(tile, x + c, tile.channels - c, planes + c, plane_step);
}

template <int kSide>
void backward(const SquareTile& given, const float* planes, int64_t plane_step, const Finish& finish,
              float* y) {
  constexpr int kOutputs = kSide - 2;
  const SquareTile tile = given;
  for_vectors(tile.channels, [&](int64_t c, int64_t count) COREML_EP_INLINE {
    Vec half[kOutputs][kSide], in[kSide], out[kOutputs];
    unroll<kSide>([&](int j) COREML_EP_INLINE {
      unroll<kSide>([&](int i) COREML_EP_INLINE { in[i] = load(planes + c + (i * kSide + j) * plane_step); });
      gather(in, out);
      unroll<kOutputs>([&](int i) COREML_EP_INLINE { half[i][j] = out[i]; });
    });
    const Finisher finisher(finish, y, c, count);
    unroll<kOutputs>([&](int i) COREML_EP_INLINE {
      if (i >= tile.bottom) return;
      gather(half[i], out);
      unroll<kOutputs>([&](int j) COREML_EP_INLINE {
        if (j < tile.right) finisher.put(out[j], tile.origin + i * tile.row_step + j * tile.column_step);
      });
    });
  });
}

}  // namespace

template <>
const WinogradKernels& table_for<WinogradKernels, kIsa>() {
  static constexpr WinogradKernels table{{forward<4>, backward<4>}, {forward<6>, backward<6>}};
  return table;
}

}  // namespace coreml_ep::cpu
