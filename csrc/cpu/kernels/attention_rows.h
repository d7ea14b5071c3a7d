// Attention for one query at a time, and the test that tells whether a shortcut can be trusted.
#pragma once

#include "cpu/kernels/attention.h"
#include "cpu/kernels/functions.h"

namespace coreml_ep::cpu {
namespace {

constexpr int64_t kKeys = AttentionKernels::kKeys;
constexpr float kLowest = -__FLT_MAX__;

HWY_INLINE void fetch(const float* row, int64_t floats) {
  for (int64_t i = 0; i < floats; i += 16) __builtin_prefetch(row + i, 0, 2);
}

// Whether each row has a length below about 1e6. No product of two such rows shows beside a mask's -1e30.
bool are_ordinary(const float* first, int64_t stride, int64_t rows, int64_t size) {
  auto ordinary = hn::FirstN(kF, kLanes);
  for (int64_t row = 0; row < rows; ++row, first += stride) {
    Vec squares = splat(0);
    for_vectors(size, [&](int64_t i, int64_t n) {
      const Vec x = load(first + i, n);
      squares = hn::MulAdd(x, x, squares);
    });
    ordinary = hn::And(ordinary, squares < splat(1e12F / kLanes));
  }
  return hn::AllTrue(kF, ordinary);
}

// Whether the queries are ordinary, and the keys and values from `first` on.
bool is_ordinary_from(const AttentionBlock& a, int64_t first) {
  if (first == a.keys) return true;
  if (!are_ordinary(a.query, a.query_stride, a.queries, a.depth)) return false;
  const int64_t count = __atomic_load_n(a.ordinary_from, __ATOMIC_RELAXED) - first;
  if (count <= 0) return true;
  if (!are_ordinary(a.key + first * a.key_stride, a.key_stride, count, a.depth) ||
      !are_ordinary(a.value + first * a.value_stride, a.value_stride, count, a.value_depth))
    return false;
  __atomic_store_n(a.ordinary_from, first, __ATOMIC_RELAXED);
  return true;
}

HWY_INLINE Vec capped(Vec score, float softcap) { return tanh(score / splat(softcap)) * splat(softcap); }

// With both masks, but not the causal one.
HWY_INLINE float score_of(const AttentionBlock& a, int64_t row, int64_t key) {
  const auto entry = [&](const AttentionMask& m) { return m.data[row * m.row_stride + key * m.step]; };
  const float mask = a.mask.data ? entry(a.mask) : 0;
  if (a.keep.data && entry(a.keep) == 0) return mask;
  const float *q = a.query + row * a.query_stride, *k = a.key + key * a.key_stride;
  Vec sum = splat(0);
  for_vectors(a.depth, [&](int64_t i, int64_t n) {
    sum = hn::MulAdd(load(q + i, n) * splat(a.scale), load(k + i, n), sum);
  });
  const float score = hn::ReduceSum(kF, sum);
  return (a.softcap != 0 ? hn::GetLane(capped(splat(score), a.softcap)) : score) + mask;
}

// One query by the definition: every key counts, and the weights are normalised before they meet the values.
// The scores are computed three times, so that they need no memory.
void attend_plainly(const AttentionBlock& a, int64_t row) {
  const auto score = [&](int64_t key) {
    if (a.window > 0 && key <= a.last_key + row - a.window) return -kInfinity;
    if (key <= a.last_key + row) return score_of(a, row, key);
    return a.keep.data ? -kInfinity : score_of(a, row, key) - kInfinity;
  };
  float *out = a.out + row * a.out_stride, peak = __builtin_fmaxf(kLowest, a.sink);
  const auto power = [&](int64_t key) { return hn::GetLane(exp_nonpositive(splat(score(key) - peak))); };
  for (int64_t key = 0; key < a.keys; ++key) peak = __builtin_fmaxf(peak, score(key));
  float total = hn::GetLane(exp_nonpositive(splat(a.sink - peak)));
  for (int64_t key = 0; key < a.keys; ++key) total += power(key);
  const bool weighs_nothing = a.guarded ? !(total > 0) : a.blind_gives_zeros && total == 0;
  for_vectors(a.value_depth, [&](int64_t i, int64_t n) { store(splat(0), out + i, n); });
  for (int64_t key = 0; key < a.keys; ++key) {
    const Vec weight = splat(weighs_nothing ? 0 : power(key) / total);
    for_vectors(a.value_depth, [&](int64_t i, int64_t n) {
      store(hn::MulAdd(weight, load(a.value + key * a.value_stride + i, n), load(out + i, n)), out + i, n);
    });
  }
}

// A lone query, as in decoding, would fill one lane. Here the head's depth fills them.
// Returns whether the result can be trusted.
bool attend_one(const AttentionBlock& a, int64_t row, float* scratch) {
  float *out = a.out + row * a.out_stride, peak = kLowest, total = 0;
  const int64_t keys = HWY_MIN(a.keys, a.last_key + row + 1);
  for (int64_t first = 0; first < keys; first += kKeys) {
    const int64_t count = HWY_MIN(kKeys, keys - first);
    const float before = peak, *values = a.value + first * a.value_stride;
    for (int64_t j = 0; j < count; ++j) {
      fetch(values + j * a.value_stride, a.value_depth);
      scratch[j] = score_of(a, row, first + j);
      peak = scratch[j] > peak ? scratch[j] : peak;
    }
    const Vec rescale = exp_nonpositive(splat(before - peak));
    Vec sum = splat(0);
    for_vectors(count, [&](int64_t j, int64_t n) {
      const Vec weight =
          hn::IfThenElseZero(hn::FirstN(kF, n), exp_nonpositive(load(scratch + j, n) - splat(peak)));
      store(weight, scratch + j);
      sum = sum + weight;
    });
    total = total * hn::GetLane(rescale) + hn::ReduceSum(kF, sum);
    for_vectors(a.value_depth, [&](int64_t i, int64_t n) {
      Vec even = first > 0 ? load(out + i, n) * rescale : splat(0), odd = splat(0);
      const auto term = [&](int64_t j, Vec onto) {
        return hn::MulAdd(splat(scratch[j]), load(values + j * a.value_stride + i, n), onto);
      };
      for (int64_t j = 0; j + 1 < count; j += 2) {
        even = term(j, even);
        odd = term(j + 1, odd);
      }
      store(count % 2 ? term(count - 1, even + odd) : even + odd, out + i, n);
    });
  }
  auto finite = hn::FirstN(kF, kLanes);
  for_vectors(a.value_depth, [&](int64_t i, int64_t n) {
    const Vec result = load(out + i, n) / splat(total);
    finite = hn::And(finite, hn::Abs(result) < splat(kInfinity));
    store(result, out + i, n);
  });
  return hn::AllTrue(kF, finite) && is_ordinary_from(a, keys);
}

}  // namespace
}  // namespace coreml_ep::cpu
