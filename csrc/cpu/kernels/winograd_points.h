// Fast convolution along one axis. A tile and a filter are polynomials, which are evaluated at chosen points,
// multiplied there, and interpolated. Each length is written out, so that its symmetries save work.
#pragma once

#include "cpu/kernels/unroll.h"
#include "cpu/kernels/winograd.h"

namespace coreml_ep::cpu {
namespace {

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

// Each function reads a list through get(index) and writes one through put(index, value):
//   `evaluate` from a tile's inputs to its planes;
//   `weigh` from a filter's taps to its planes, with the divisors of Lagrange's interpolation;
//   `interpolate` from the products to the outputs, until `put` returns false. It leaves out the last plane,
//   the point at infinity, which adds to the last output alone.
//
// More than six real points would amplify rounding errors, so long tiles have 0, 1, -1, the other roots of
// unity and infinity. Two conjugate roots take three planes, as a complex product takes three real ones.
template <int kInputs>
struct Points {
  static constexpr int kOrder = kInputs - 2, kHalf = kOrder / 2, kQuarter = kOrder / 4;
  static constexpr Circle<kOrder> kCircle{};

  // A real Fourier transform. The roots k and kHalf - k share their even and their odd terms.
  template <class Get, class PutReal, class PutComplex>
  static HWY_INLINE void fourier(const Get& get, const PutReal& put, const PutComplex& put_complex) {
    Vec sums[kHalf + 1], differences[kHalf];
    sums[0] = get(0);
    sums[kHalf] = get(kHalf);
    unroll<kHalf - 1>([&](int i) COREML_EP_INLINE {
      const Vec low = get(i + 1), high = get(kOrder - i - 1);
      sums[i + 1] = low + high;
      differences[i + 1] = low - high;
    });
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
  static HWY_INLINE void evaluate(const Get& get, const Put& put) {
    put(0, get(kOrder) - get(0));
    put(products_for(kInputs) - 1, get(kOrder + 1) - get(1));
    fourier([&](int i) COREML_EP_INLINE { return get(i == 0 ? kOrder : i); }, put,
            [&](int k, Vec re, Vec im) COREML_EP_INLINE {
              put(3 * k, re + im);
              put(3 * k + 1, re);
              put(3 * k + 2, im);
            });
  }

  template <class Get, class Put>
  static HWY_INLINE void weigh(int64_t taps, const Get& get, const Put& put) {
    put(0, hn::Neg(get(0)));
    put(products_for(kInputs) - 1, get(taps - 1));
    fourier([&](int i) COREML_EP_INLINE { return i < taps ? get(i) * splat(2.0F / kOrder) : splat(0); },
            [&](int plane, Vec v) COREML_EP_INLINE { put(plane, v * splat(0.5F)); },
            [&](int k, Vec re, Vec im) COREML_EP_INLINE {
              put(3 * k, re);
              put(3 * k + 1, hn::Neg(re + im));
              put(3 * k + 2, im - re);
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

// 0, 1, -1 and infinity, for 3 taps.
template <>
struct Points<4> {
  template <class Get, class Put>
  static HWY_INLINE void weigh(int64_t, const Get& get, const Put& put) {
    const Vec first = get(0), middle = get(1), last = get(2), even = (first + last) * splat(0.5F);
    put(0, hn::Neg(first));
    put(1, plus(even, 0.5F, middle));
    put(2, minus(even, 0.5F, middle));
    put(3, last);
  }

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

// 0, a, -a, b, -b and infinity. These round less than 1 and 2 would.
template <>
struct Points<6> {
  static constexpr float kA = 0.625F, kB = 1.5F;

  template <class Get, class Put>
  static HWY_INLINE void weigh(int64_t taps, const Get& get, const Put& put) {
    const auto put_pair = [&](int plane, float point, float other) COREML_EP_INLINE {
      float factor = 1 / (2 * point * point * (point * point - other * other));
      Vec terms[2] = {get(0) * splat(factor), get(1) * splat(factor *= point)};
      unroll<3>([&](int i) COREML_EP_INLINE {
        if (i + 2 < taps) terms[i % 2] = plus(terms[i % 2], factor *= point, get(i + 2));
      });
      put(plane, terms[0] + terms[1]);
      put(plane + 1, terms[0] - terms[1]);
    };
    put(0, get(0) * splat(1 / (kA * kA * kB * kB)));
    put_pair(1, kA, kB);
    put_pair(3, kB, kA);
    put(5, get(taps - 1));
  }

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

}  // namespace
}  // namespace coreml_ep::cpu
