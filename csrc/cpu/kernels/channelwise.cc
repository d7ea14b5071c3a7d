// Depthwise kernels up to 3×3 stay in registers and slide along a line, one vector of channels at a time.
// Larger ones take tiles of 8 neighbouring positions. For the usual kernels each input
// vector is loaded once and serves every position that it lies under.
#include "cpu/kernels/channelwise.h"

#include "cpu/kernels/finisher.h"
#include "cpu/kernels/functions.h"

namespace coreml_ep::cpu {
namespace {

constexpr int kTile = 8;

// A kernel of 0 stands for any kernel, stride and dilation. An inner tile is whole and meets no padding.
template <int kKernel, int kStride, bool kInner>
HWY_INLINE void convolve_tile(const WindowLine& w, const Finish& finish, int64_t position, int64_t channel,
                              int64_t count) {
  const int64_t channels = w.channels, first = position * w.stride - w.pad;
  const auto inside = [&](int64_t i) COREML_EP_INLINE {
    return kInner || static_cast<uint64_t>(first + i) < static_cast<uint64_t>(w.width);
  };
  Vec sums[kTile];
  unroll<kTile>([&](int i) COREML_EP_INLINE { sums[i] = splat(0); });
  for (int64_t line = 0; line < w.source_count; ++line) {
    const float* x = w.sources[line].x + first * channels + channel;
    const float* weights = w.sources[line].weights + channel;
    if constexpr (kKernel == 0) {
      for (int64_t tap = 0; tap < w.kernel; ++tap) {
        const Vec weight = load(weights + tap * channels, count);
        unroll<kTile>([&](int i) COREML_EP_INLINE {
          const int64_t at = i * w.stride + tap * w.dilation;
          if (inside(at)) sums[i] = hn::MulAdd(load(x + at * channels, count), weight, sums[i]);
        });
      }
    } else {
      Vec taps[kKernel];
      unroll<kKernel>([&](int t) COREML_EP_INLINE { taps[t] = load(weights + t * channels, count); });
      unroll<(kTile - 1) * kStride + kKernel>([&](int at) COREML_EP_INLINE {
        const Vec value = inside(at) ? load(x, count) : splat(0);
        x += channels;
        unroll<kTile>([&](int i) COREML_EP_INLINE {
          const int t = at - i * kStride;
          if (t >= 0 && t < kKernel) sums[i] = hn::MulAdd(value, taps[t], sums[i]);
        });
      });
    }
  }
  const Finisher finisher(finish, w.out, channel, count);
  unroll<kTile>([&](int i) COREML_EP_INLINE {
    if (kInner || position + i < w.end) finisher.put(sums[i], (position + i) * channels);
  });
}

// The arguments are copies, so that the compiler knows that no store changes them.
template <int kKernel, int kStride>
HWY_NOINLINE void convolve_with(const WindowLine w, const Finish finish) {
  const int64_t whole = w.channels / kLanes * kLanes;
  const int64_t reach = (kTile - 1) * w.stride + (w.kernel - 1) * w.dilation;
  for (int64_t position = w.begin; position < w.end; position += kTile) {
    const int64_t first = position * w.stride - w.pad;
    int64_t channel = 0;
    if (first >= 0 && first + reach < w.width && position + kTile <= w.end) {
      for (; channel < whole; channel += kLanes)
        convolve_tile<kKernel, kStride, true>(w, finish, position, channel, kLanes);
    }
    for (; channel < whole; channel += kLanes)
      convolve_tile<kKernel, kStride, false>(w, finish, position, channel, kLanes);
    if (whole < w.channels)
      convolve_tile<kKernel, kStride, false>(w, finish, position, whole, w.channels % kLanes);
  }
}

template <int kStride, int kLines>
HWY_INLINE void slide_vector(const WindowLine& w, const Finish& finish, int64_t channel, int64_t count) {
  Vec taps[kLines][3], column[kLines];
  const float* lines[kLines];
  unroll<kLines>([&](int line) COREML_EP_INLINE {
    lines[line] = w.sources[line].x + channel;
    unroll<3>([&](int t) COREML_EP_INLINE {
      taps[line][t] = load(w.sources[line].weights + t * w.channels + channel, count);
    });
  });
  int64_t at = w.begin * kStride - w.pad;
  const auto advance = [&]() COREML_EP_INLINE {
    const bool inside = static_cast<uint64_t>(at) < static_cast<uint64_t>(w.width);
    unroll<kLines>([&](int line) COREML_EP_INLINE {
      column[line] = HWY_LIKELY(inside) ? load(lines[line] + at * w.channels, count) : splat(0);
    });
    ++at;
  };
  const auto add = [&](int tap, Vec sum) COREML_EP_INLINE {
    unroll<kLines>([&](int line) COREML_EP_INLINE { sum = hn::MulAdd(column[line], taps[line][tap], sum); });
    return sum;
  };
  const Finisher finisher(finish, w.out, channel, count);
  advance();
  Vec one = add(0, splat(0)), two = one;  // the sums that have had one and two taps
  if constexpr (kStride == 1) {
    advance();
    two = add(1, one);
    one = add(0, splat(0));
  }
  for (int64_t position = w.begin; position < w.end; ++position) {
    if constexpr (kStride == 2) {
      advance();
      two = add(1, one);
    }
    advance();
    finisher.put(add(2, two), position * w.channels);
    if constexpr (kStride == 1) two = add(1, one);
    one = add(0, splat(0));
  }
}

template <int kStride, int kLines = 3>
HWY_NOINLINE void slide(const WindowLine w, const Finish finish) {
  if constexpr (kLines > 1) {
    if (w.source_count < kLines) return slide<kStride, kLines - 1>(w, finish);
  }
  for_vectors(w.channels, [&](int64_t channel, int64_t count)
                              COREML_EP_INLINE { slide_vector<kStride, kLines>(w, finish, channel, count); });
}

void convolve(const WindowLine& w, const Finish& finish) {
  const auto is = [&](int kernel, int stride) {
    return w.kernel == kernel && w.stride == stride && w.dilation == 1;
  };
  const bool small = w.source_count >= 1 && w.source_count <= 3;
  if (small && is(3, 1)) return slide<1>(w, finish);
  if (small && is(3, 2)) return slide<2>(w, finish);
  if (is(3, 1)) return convolve_with<3, 1>(w, finish);
  if (is(5, 1)) return convolve_with<5, 1>(w, finish);
  if (is(5, 2)) return convolve_with<5, 2>(w, finish);
  if (is(7, 1)) return convolve_with<7, 1>(w, finish);
  convolve_with<0, 0>(w, finish);
}

// The columns [begin, end) of the input that lie under one position, and how to finish its result.
struct PoolWindow {
  int64_t position, begin, end;
  float start, divisor;
};

template <int kVectors, class Combine>
HWY_INLINE void pool_vectors(const WindowLine& w, const PoolWindow& window, const Combine& combine,
                             int64_t channel, int64_t count) {
  Vec results[kVectors];
#pragma GCC unroll 4
  for (Vec& result : results) result = splat(window.start);
  for (int64_t line = 0; line < w.source_count; ++line) {
    for (int64_t i = window.begin; i < window.end; ++i) {
      const float* x = w.sources[line].x + i * w.channels + channel;
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) results[v] = combine(results[v], load(x + v * kLanes, count));
    }
  }
  float* out = w.out + window.position * w.channels + channel;
#pragma GCC unroll 4
  for (int v = 0; v < kVectors; ++v) {
    store(window.divisor == 1 ? results[v] : results[v] / splat(window.divisor), out + v * kLanes, count);
  }
}

// `divisor` takes the number of taps inside the input. With a reciprocal, ones would not average to
// exactly 1.
template <class Combine, class Divisor>
HWY_INLINE void pool(const WindowLine w, float start, const Combine& combine, const Divisor& divisor) {
  for (int64_t position = w.begin; position < w.end; ++position) {
    const int64_t first = position * w.stride - w.pad;
    const int64_t begin = HWY_MAX(first, 0), end = HWY_MAX(HWY_MIN(first + w.kernel, w.width), begin);
    const PoolWindow window{position, begin, end, start, divisor((end - begin) * w.source_count)};
    int64_t channel = 0;
    // Four vectors at a time hide the latency of combining. With lambdas here, GCC 12 crashed under TSan.
    for (; channel + 4 * kLanes <= w.channels; channel += 4 * kLanes)
      pool_vectors<4>(w, window, combine, channel, kLanes);
    for (; channel + kLanes <= w.channels; channel += kLanes)
      pool_vectors<1>(w, window, combine, channel, kLanes);
    if (channel < w.channels) pool_vectors<1>(w, window, combine, channel, w.channels - channel);
  }
}

// A NaN wins, as in every other maximum.
void max_pool(const WindowLine& w) {
  pool(w, -__builtin_inff(), [](Vec best, Vec x) { return maximum(x, best); }, [](int64_t) { return 1.0F; });
}

void average(const WindowLine& w, int64_t taps) {
  pool(
      w, 0, [](Vec sum, Vec x) { return sum + x; },
      [=](int64_t inside) { return static_cast<float>(taps > 0 ? taps : HWY_MAX(inside, 1)); });
}

// The sum of term(row) over all rows, in four chains to hide the latency of an addition.
template <class Term>
HWY_INLINE Vec sum_rows(int64_t rows, const Term& term) {
  Vec sums[4] = {splat(0), splat(0), splat(0), splat(0)};
  int64_t row = 0;
  for (; row + 4 <= rows; row += 4) unroll<4>([&](int i) COREML_EP_INLINE { sums[i] += term(row + i); });
  for (; row < rows; ++row) sums[0] += term(row);
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

void moments(const float* x, int64_t rows, int64_t channels, float* means, float* squares) {
  for_vectors(channels, [&](int64_t channel, int64_t count) COREML_EP_INLINE {
    const auto value = [&](int64_t row)
                           COREML_EP_INLINE { return load(x + row * channels + channel, count); };
    const Vec mean = sum_rows(rows, value) / splat(static_cast<float>(rows));
    const auto square = [&](int64_t row)
                            COREML_EP_INLINE { return (value(row) - mean) * (value(row) - mean); };
    store(mean, means + channel, count);
    store(sum_rows(rows, square), squares + channel, count);
  });
}

}  // namespace

template <>
const ChannelwiseKernels& table_for<ChannelwiseKernels, kIsa>() {
  static constexpr ChannelwiseKernels table{convolve, max_pool, average, moments};
  return table;
}

}  // namespace coreml_ep::cpu
