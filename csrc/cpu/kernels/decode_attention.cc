// A head's depth fills the lanes, and a tile is up to kRows queries by four keys, or by four vectors of the
// values. Decoding is bound by memory, so a block's scores fetch the first half of the next block, and its
// sums the second. A narrow cache is widened a block at a time, in the L1 cache.
#include "cpu/kernels/decode_attention.h"

#include "cpu/kernels/elementwise.h"
#include "cpu/kernels/functions.h"

namespace coreml_ep::cpu {
namespace {

using Format = CacheRows::Format;

constexpr int kRows = kIsa == Isa::avx512 || HWY_ARCH_ARM_A64 ? 4 : 3, kWide = 4;  // fill the registers
constexpr int64_t kKeys = DecodeKernels::kKeys, kLine = DecodeKernels::kLine;
constexpr float kLowest = -__FLT_MAX__;

HWY_INLINE int64_t whole_lines(int64_t floats) { return (floats + kLine - 1) / kLine * kLine; }

void widen_int8(const int8_t* from, const float* scale, float* out, int64_t depth) {
  constexpr hn::Rebind<int8_t, Floats> kBytes;
  for_vectors(depth, [&](int64_t i, int64_t n) {
    const auto bytes = n == kLanes ? hn::LoadU(kBytes, from + i) : hn::LoadN(kBytes, from + i, n);
    store(hn::ConvertTo(kF, hn::PromoteTo(kI, bytes)) * load(scale + i, n), out + i, n);
  });
}

void widen_int4(const uint8_t* from, const float* scale, float* out, int64_t depth) {
  constexpr hn::Rebind<uint8_t, Floats> kBytes;
  int64_t i = 0;
  for (; i + 2 * kLanes <= depth; i += 2 * kLanes) {
    const auto pairs = hn::PromoteTo(kI, hn::LoadU(kBytes, from + i / 2));
    const Vec low = hn::ConvertTo(kF, hn::And(pairs, hn::Set(kI, 15))) - splat(8);
    const Vec high = hn::ConvertTo(kF, hn::ShiftRight<4>(pairs)) - splat(8);
    store(hn::InterleaveWholeLower(kF, low, high) * load(scale + i), out + i);
    store(hn::InterleaveWholeUpper(kF, low, high) * load(scale + i + kLanes), out + i + kLanes);
  }
  for (; i < depth; ++i) out[i] = static_cast<float>((from[i / 2] >> (i % 2 * 4) & 15) - 8) * scale[i];
}

void widen(const CacheRows& rows, int64_t first, int64_t count, float* out) {
  const std::byte* from = rows.data + first * rows.stride;
  if (rows.format == Format::fp16) {
    const auto* halves = reinterpret_cast<const uint16_t*>(from);
    return table_for<ElementwiseKernels, kIsa>().from_half(halves, out, count * rows.depth);
  }
  for (int64_t row = 0; row < count; ++row, from += rows.stride, out += rows.depth) {
    if (rows.format == Format::int8) {
      widen_int8(reinterpret_cast<const int8_t*>(from), rows.scale, out, rows.depth);
    } else {
      widen_int4(reinterpret_cast<const uint8_t*>(from), rows.scale, out, rows.depth);
    }
  }
}

// A block of keys or values as floats.
struct Block {
  const float* data;
  int64_t stride, depth, count;
};

Block read_block(const CacheRows& rows, int64_t first, int64_t count, float* spare) {
  if (rows.format == Format::fp32) {
    const auto* data = reinterpret_cast<const float*>(rows.data + first * rows.stride);
    return {data, rows.stride / int64_t{sizeof(float)}, rows.depth, count};
  }
  widen(rows, first, count, spare);
  return {spare, rows.depth, rows.depth, count};
}

// Walks the keys and the values from a row on. Two streams at once draw a quarter more from memory than one
// after the other. Rows with gaps between them are left to the processor. Tiles of queries
// share half a block of rows, so that memory is busy during each of them.
class Prefetcher {
 public:
  Prefetcher(const DecodeBlock& a, int64_t first, int tile = 0, int tiles = 1)
      : keys_(a.keys.data + (first + kKeys / 2 * tile / tiles) * a.keys.stride),
        values_(a.values.data + (first + kKeys / 2 * tile / tiles) * a.values.stride),
        step_(a.keys.stride <= 4 * a.keys.depth
                  ? ((64 >> static_cast<int>(a.keys.format)) + tiles - 1) / tiles
                  : 0) {}

  // Call for so many lines of floats read. Each stream advances by half as many.
  HWY_INLINE void fetch(int lines) {
#pragma GCC unroll 4
    for (int i = 0; i < lines; i += 2, keys_ += step_, values_ += step_) {
      __builtin_prefetch(keys_);
      __builtin_prefetch(values_);
    }
  }

 private:
  const std::byte *keys_, *values_;
  int64_t step_;  // the bytes of 16 elements: each format is half as wide as the one before
};

template <class D>
HWY_INLINE void store_folded(D d, hn::Vec<D> v, float* out) {
  if constexpr (hn::MaxLanes(D()) == 4) {
    hn::StoreU(v, d, out);
  } else {
    const hn::Half<D> half;
    store_folded(half, hn::LowerHalf(half, v) + hn::UpperHalf(half, v), out);
  }
}

// The sum of each of four vectors' lanes.
HWY_INLINE void store_sums(const Vec (&v)[kWide], float* out) {
  constexpr hn::Repartition<uint64_t, Floats> kPairs;
  const auto ab =
      hn::BitCast(kPairs, hn::InterleaveLower(kF, v[0], v[1]) + hn::InterleaveUpper(kF, v[0], v[1]));
  const auto cd =
      hn::BitCast(kPairs, hn::InterleaveLower(kF, v[2], v[3]) + hn::InterleaveUpper(kF, v[2], v[3]));
  store_folded(kF,
               hn::BitCast(kF, hn::InterleaveLower(kPairs, ab, cd)) +
                   hn::BitCast(kF, hn::InterleaveUpper(kPairs, ab, cd)),
               out);
}

// The queries are padded with zeros to `stride`.
template <int kR>
HWY_NOINLINE void score(const float* queries, int64_t stride, const Block& keys, float* scores,
                        Prefetcher ahead) {
  for (int64_t first = 0; first < keys.count; first += kWide) {
    const float* rows[kWide];
#pragma GCC unroll 4
    for (int k = 0; k < kWide; ++k) rows[k] = keys.data + HWY_MIN(first + k, keys.count - 1) * keys.stride;
    Vec sums[kR][kWide];
#pragma GCC unroll 16
    for (int i = 0; i < kR * kWide; ++i) sums[i / kWide][i % kWide] = splat(0);
    for_vectors(keys.depth, [&](int64_t i, int64_t n) __attribute__((always_inline)) {
      ahead.fetch(kWide * kLanes / kLine);
      Vec q[kR];
#pragma GCC unroll 4
      for (int r = 0; r < kR; ++r) q[r] = load(queries + r * stride + i);
#pragma GCC unroll 4
      for (int k = 0; k < kWide; ++k) {
        const Vec key = load(rows[k] + i, n);
#pragma GCC unroll 4
        for (int r = 0; r < kR; ++r) sums[r][k] = hn::MulAdd(q[r], key, sums[r][k]);
      }
    });
#pragma GCC unroll 4
    for (int r = 0; r < kR; ++r) store_sums(sums[r], scores + r * kKeys + first);
  }
}

// Adds the weighted values to kV vectors of each query's sum, from `column` on. The last has `n` lanes.
template <int kR, int kV>
HWY_INLINE void weigh_tile(const float* weights, const Block& values, int64_t column, int64_t n, float* sums,
                           int64_t stride, Prefetcher& ahead) {
  Vec tile[kR][kV];
#pragma GCC unroll 16
  for (int i = 0; i < kR * kV; ++i) tile[i / kV][i % kV] = splat(0);
  const float* row = values.data + column;
  for (int64_t key = 0; key < values.count; ++key, row += values.stride) {
    ahead.fetch((kV * kLanes + kLine - 1) / kLine);
    Vec weight[kR];
#pragma GCC unroll 4
    for (int r = 0; r < kR; ++r) weight[r] = splat(weights[r * kKeys + key]);
#pragma GCC unroll 4
    for (int v = 0; v < kV; ++v) {
      const Vec value = load(row + v * kLanes, n);
#pragma GCC unroll 4
      for (int r = 0; r < kR; ++r) tile[r][v] = hn::MulAdd(weight[r], value, tile[r][v]);
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < kR * kV; ++i) {
    float* at = sums + i / kV * stride + column + i % kV * kLanes;
    store(load(at) + tile[i / kV][i % kV], at);
  }
}

template <int kR>
HWY_NOINLINE void weigh(const float* weights, const Block& values, float* sums, int64_t stride,
                        Prefetcher ahead) {
  int64_t column = 0;
  for (; column + kWide * kLanes <= values.depth; column += kWide * kLanes)
    weigh_tile<kR, kWide>(weights, values, column, kLanes, sums, stride, ahead);
  for (; column < values.depth; column += kLanes)
    weigh_tile<kR, 1>(weights, values, column, values.depth - column, sums, stride, ahead);
}

// Calls body.template operator()<rows>(first, tile, tiles) for tiles of nearly equal height.
template <class Body>
HWY_INLINE void for_tiles(int64_t count, const Body& body) {
  const auto tiles = static_cast<int>((count + kRows - 1) / kRows);
  int64_t first = 0;
  for (int tile = 0; tile < tiles; ++tile) {
    const int64_t rows = (count - first) / (tiles - tile);
    if (rows == 1) body.template operator()<1>(first, tile, tiles);
    if (rows == 2) body.template operator()<2>(first, tile, tiles);
    if (rows == 3) body.template operator()<3>(first, tile, tiles);
    if (rows == 4) body.template operator()<kRows>(first, tile, tiles);
    first += rows;
  }
}

// A query's running softmax. `totals` is a vector, whose lanes are summed at the end.
struct Running {
  float *sums, *totals, *peak;
  int64_t depth;
};

// Turns the scores of `count` keys from `first` on into weights, and rescales the sums if the peak grows.
// A NaN need not win the maximum: it reaches the result through the total.
void exponentiate(const DecodeQuery& query, float softcap, int64_t first, int64_t count, float* scores,
                  const Running& running) {
  const auto bound = [&](int64_t key) {
    return splat(static_cast<float>(HWY_MIN(HWY_MAX(key - first, 0), count)));
  };
  const Vec low = bound(query.first), high = bound(query.end);
  Vec peaks = splat(*running.peak);
  for (int64_t i = 0; i < count; i += kLanes) {
    Vec s = load(scores + i);
    if (softcap > 0) s = tanh(s * splat(1 / softcap)) * splat(softcap);
    if (query.bias) s = s + (query.bias_step ? load(query.bias + first + i, count - i) : splat(*query.bias));
    const Vec key = hn::Iota(kF, static_cast<float>(i));
    s = hn::IfThenElse(hn::And(key >= low, key < high), s, splat(-kInfinity));
    peaks = hn::Max(s, peaks);
    store(s, scores + i);
  }
  const float peak = hn::ReduceMax(kF, peaks);
  Vec totals = load(running.totals);
  if (peak != *running.peak) {
    const Vec rescale = exp_nonpositive(splat(*running.peak - peak));
    for (int64_t i = 0; i < running.depth; i += kLanes)
      store(load(running.sums + i) * rescale, running.sums + i);
    totals = totals * rescale;
    *running.peak = peak;
  }
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec weight = exp_nonpositive(load(scores + i) - splat(peak));
    totals = totals + weight;
    store(weight, scores + i);
  }
  store(totals, running.totals);
}

void attend(const DecodeBlock& a, float* scratch) {
  const int64_t depth = a.values.depth, stride = whole_lines(HWY_MAX(a.keys.depth, depth));
  float *queries = scratch, *sums = queries + a.count * stride, *totals = sums + a.count * stride;
  float *scores = totals + a.count * kLine, *spare = scores + a.count * kKeys;
  float peaks[DecodeKernels::kMostQueries];
  for (float* at = scratch; at < spare; at += kLanes) store(splat(0), at);
  for (int64_t r = 0; r < a.count; ++r) {
    peaks[r] = kLowest;
    for_vectors(a.keys.depth, [&](int64_t i, int64_t n) {
      store(load(a.queries[r].query + i, n) * splat(a.scale), queries + r * stride + i, n);
    });
  }

  for (int64_t first = a.first; first < a.end; first += kKeys) {
    const int64_t count = HWY_MIN(kKeys, a.end - first);
    Prefetcher(a, first + 3 * kKeys).fetch(1);  // so that the page walk is over when the stream gets there
    const Block keys = read_block(a.keys, first, count, spare);
    for_tiles(a.count, [&]<int kR>(int64_t r, int tile, int tiles) {
      score<kR>(queries + r * stride, stride, keys, scores + r * kKeys,
                Prefetcher(a, first + kKeys, tile, tiles));
    });
    for (int64_t r = 0; r < a.count; ++r) {
      exponentiate(a.queries[r], a.softcap, first, count, scores + r * kKeys,
                   {sums + r * stride, totals + r * kLine, peaks + r, depth});
    }
    const Block values = read_block(a.values, first, count, spare);
    for_tiles(a.count, [&]<int kR>(int64_t r, int tile, int tiles) {
      weigh<kR>(scores + r * kKeys, values, sums + r * stride, stride,
                Prefetcher(a, first + kKeys + kKeys / 2, tile, tiles));
    });
  }

  for (int64_t r = 0; r < a.count; ++r) {
    float* partial = a.partials + r * (depth + 2);
    for_vectors(depth, [&](int64_t i, int64_t n) { store(load(sums + r * stride + i), partial + i, n); });
    partial[depth] = peaks[r];
    partial[depth + 1] = hn::ReduceSum(kF, load(totals + r * kLine));
  }
}

bool merge(const DecodeQuery& query, const float* partials, int64_t count, int64_t stride, int64_t depth) {
  float peak = HWY_MAX(query.sink, kLowest);
  for (int64_t p = 0; p < count; ++p) peak = __builtin_fmaxf(peak, partials[p * stride + depth]);
  Vec total = exp_nonpositive(splat(query.sink - peak));
  for (int64_t p = 0; p < count; ++p, partials += stride) {
    const Vec share = exp_nonpositive(splat(partials[depth] - peak));
    total = hn::MulAdd(splat(partials[depth + 1]), share, total);
    for_vectors(depth, [&](int64_t i, int64_t n) {
      store(hn::MulAdd(load(partials + i, n), share, p > 0 ? load(query.out + i, n) : splat(0)),
            query.out + i, n);
    });
  }
  const auto saw_something = hn::Not(total == splat(0));  // Highway's != is false for NaN on x86
  auto trusted = saw_something;
  for_vectors(depth, [&](int64_t i, int64_t n) {
    const Vec result = hn::IfThenElseZero(saw_something, load(query.out + i, n) / total);
    trusted = hn::And(trusted, hn::Abs(result) < splat(kInfinity));
    store(result, query.out + i, n);
  });
  return hn::AllTrue(kF, trusted);
}

}  // namespace

template <>
const DecodeKernels& table_for<DecodeKernels, kIsa>() {
  static constexpr DecodeKernels kTable{attend, merge, widen};
  return kTable;
}

}  // namespace coreml_ep::cpu
