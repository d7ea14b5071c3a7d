// Flash attention. Queries stand in the lanes of 1 to 4 vectors. Both products then read keys and values one
// float at a time, where they lie, so nothing is packed, any head size suits, and the softmax needs no sum
// across lanes. Keys come in blocks whose scores fit the L1 cache, and the softmax is rescaled as its maximum
// grows. Those shortcuts, and skipping hidden keys, hold for values of ordinary size. Other blocks are
// computed again by the definition.
#include "cpu/kernels/attention.h"

#include "cpu/kernels/functions.h"
#include "cpu/kernels/transpose.h"

namespace coreml_ep::cpu {
namespace {

constexpr int kVectors = kIsa == Isa::avx512 || HWY_ARCH_ARM_A64 ? 4 : 2, kRows = 6;  // fill the registers
constexpr int64_t kKeys = AttentionKernels::kKeys;
constexpr float kLowest = -__FLT_MAX__;

// c[r] = c[r] * rescale + the sum over i of a[r, i] * b[i]. Rows of b and c have kV vectors.
struct Product {
  const float* a;
  int64_t row_stride, step, depth;
  const float* b;
  float* c;
  const float* rescale;  // null to overwrite c
};

template <int kV, int kR>
HWY_NOINLINE void multiply_tile(const Product& p, int64_t row) {
  float* c = p.c + row * kV * kLanes;
  const float *a = p.a + row * p.row_stride, *b = p.b;
  const int64_t row_stride = p.row_stride, step = p.step;
  Vec sums[kR][kV];
#pragma GCC unroll 24
  for (int i = 0; i < kR * kV; ++i) {
    sums[i / kV][i % kV] = p.rescale ? load(c + i * kLanes) * load(p.rescale + i % kV * kLanes) : splat(0);
  }
  const float* end = b + p.depth * kV * kLanes;
  do {
    Vec columns[kV];
#pragma GCC unroll 4
    for (int v = 0; v < kV; ++v) columns[v] = load(b + v * kLanes);
#pragma GCC unroll 6
    for (int r = 0; r < kR; ++r) {
      const Vec factor = splat(a[r * row_stride]);
#pragma GCC unroll 4
      for (int v = 0; v < kV; ++v) sums[r][v] = hn::MulAdd(factor, columns[v], sums[r][v]);
    }
    a += step;
    b += kV * kLanes;
  } while (b != end);
#pragma GCC unroll 24
  for (int i = 0; i < kR * kV; ++i) store(sums[i / kV][i % kV], c + i * kLanes);
}

template <int kV>
void multiply(const Product& p, int64_t rows) {
  int64_t row = 0;
  // Two tiles of 4 keep the multipliers busier than one of 6 and one of 2.
  for (; row + kRows <= rows && rows - row != 8; row += kRows) multiply_tile<kV, kRows>(p, row);
  for (; row + 4 <= rows; row += 4) multiply_tile<kV, 4>(p, row);
  if (rows - row == 3) multiply_tile<kV, 3>(p, row);
  if (rows - row == 2) multiply_tile<kV, 2>(p, row);
  if (rows - row == 1) multiply_tile<kV, 1>(p, row);
}

HWY_INLINE void fetch(const float* row, int64_t floats) {
  for (int64_t i = 0; i < floats; i += 16) __builtin_prefetch(row + i, 0, 2);
}

// The number of keys up to the last that any query sees. A query that sees none weighs them all.
int64_t keys_in_sight(const AttentionBlock& a) {
  constexpr float kHidden = -1e30F, kSeen = -1e20F;  // so far apart that the hidden key's weight is exactly 0
  const int64_t keys = HWY_MIN(a.keys, a.last_key + a.queries);
  if (!a.mask.data || a.mask.step == 0 || a.last_key + 1 < keys) return keys;
  int64_t needed = 1;
  for (int64_t row = a.mask.row_stride ? a.queries : 1; row-- > 0 && needed < keys;) {
    const float* mask = a.mask.data + row * a.mask.row_stride;
    int64_t end = keys;
    while (end > kLanes && hn::AllTrue(kF, load(mask + end - kLanes) <= splat(kHidden))) end -= kLanes;
    while (end > 1 && mask[end - 1] <= kHidden) --end;
    needed = mask[end - 1] > kSeen ? HWY_MAX(needed, end) : keys;
  }
  return needed;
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

HWY_INLINE bool rows_equal(const float* first, int64_t stride, int64_t rows, int64_t size) {
  for (int64_t row = rows; stride != 0 && --row > 0;) {
    auto differs = hn::FirstN(kF, 0);
    for_vectors(size, [&](int64_t i, int64_t n) {
      differs = hn::Or(differs, load(first + i, n) != load(first + row * stride + i, n));
    });
    if (!hn::AllFalse(kF, differs)) return false;
  }
  return true;
}

template <int kV>
class Lanes {
 public:
  Lanes(const AttentionBlock& block, float* scratch)
      : a_(block),
        queries_(scratch),
        sums_(queries_ + block.depth * kWidth),
        scores_(sums_ + block.value_depth * kWidth),
        mask_(scores_ + kKeys * kWidth) {}

  // Returns whether the results can be trusted.
  bool attend() {
    const int64_t keys = keys_in_sight(a_), blocks = (keys + kKeys - 1) / kKeys;
    for (int64_t row = 0; row < a_.queries; ++row) fetch(a_.query + row * a_.query_stride, a_.depth);
    for (int64_t key = 0; key < HWY_MIN(keys, kKeys); ++key) fetch(a_.key + key * a_.key_stride, a_.depth);
    read_queries();
    for (int64_t i = 0; i < kWidth; i += kLanes) {
      store(splat(kLowest), peak_ + i);
      store(splat(0), total_ + i);
    }
    const int64_t size = ((keys + blocks - 1) / blocks + kRows - 1) / kRows * kRows;
    for (int64_t first = 0; first < keys; first += size) {
      const int64_t count = HWY_MIN(size, keys - first);
      multiply<kV>({a_.key + first * a_.key_stride, a_.key_stride, 1, a_.depth, queries_, scores_, nullptr},
                   count);
      if (a_.mask.data) add_mask(first, count);
      hide_later_keys(first, count);
      exponentiate(first, count);
      const float* values = a_.value + first * a_.value_stride;
      multiply<kV>({values, 1, a_.value_stride, count, scores_, sums_, first > 0 ? rescale_ : nullptr},
                   a_.value_depth);
    }
    return write_results() && is_ordinary_from(a_, a_.keep.data || has_blind_query() ? 0 : keys);
  }

 private:
  static constexpr int64_t kWidth = kV * kLanes;

  // Calls body(row, offset in the row, the vector's address) for each vector of a matrix.
  template <class Body>
  static HWY_INLINE void for_rows(float* matrix, int64_t begin, int64_t end, const Body& body) {
    for (int64_t row = begin; row < end; ++row) {
#pragma GCC unroll 4
      for (int64_t i = 0; i < kWidth; i += kLanes) body(row, i, matrix + row * kWidth + i);
    }
  }

  // Lanes without a query hold zeros.
  void into_lanes(const float* from, int64_t stride, float* to, int64_t rows) const {
    for (int64_t row = 0; a_.queries < kWidth && row < rows; ++row)
      store(splat(0), to + (row + 1) * kWidth - kLanes);
    transpose_matrix(from, stride, to, kWidth, a_.queries, rows);
  }

  void read_queries() {
    into_lanes(a_.query, a_.query_stride, queries_, a_.depth);
    const Vec scale = splat(a_.scale);
    for_rows(queries_, 0, a_.depth, [&](int64_t, int64_t, float* at) { store(load(at) * scale, at); });
  }

  void add_mask(int64_t first, int64_t count) {
    const float *mask = a_.mask.data + first * a_.mask.step, *moved = mask_;
    const int64_t step = a_.mask.step;
    if (rows_equal(mask, a_.mask.row_stride, a_.queries, step ? count : 1)) {  // as with padding
      int64_t plain = 0;
      while (plain < count && mask[plain * step] == 0) ++plain;
      return for_rows(scores_, plain, count, [&](int64_t key, int64_t, float* at) {
        store(load(at) + splat(mask[key * step]), at);
      });
    }
    into_lanes(mask, a_.mask.row_stride, mask_, step ? count : 1);
    for_rows(scores_, 0, count, [&](int64_t key, int64_t i, float* at) {
      store(load(at) + load(moved + key * step * kWidth + i), at);
    });
  }

  void hide_later_keys(int64_t first, int64_t count) {
    const int64_t seen_by_all = a_.last_key + 1 - first;
    for_rows(scores_, HWY_MAX(seen_by_all, 0), count, [&](int64_t key, int64_t i, float* at) {
      const auto hidden = hn::Iota(kF, static_cast<float>(i)) <= splat(static_cast<float>(key - seen_by_all));
      store(load(at) + hn::IfThenElseZero(hidden, splat(-kInfinity)), at);
    });
  }

  // A NaN need not win the maximum: it reaches the result through the total.
  HWY_FLATTEN void exponentiate(int64_t first, int64_t count) {
    Vec peak[kV], total[kV];
    for (int v = 0; v < kV; ++v) peak[v] = load(peak_ + v * kLanes);
    for_rows(scores_, 0, count,
             [&](int64_t, int64_t i, float* at) { peak[i / kLanes] = hn::Max(load(at), peak[i / kLanes]); });
#pragma GCC unroll 4
    for (int v = 0; v < kV; ++v) {
      store(exp_nonpositive(load(peak_ + v * kLanes) - peak[v]), rescale_ + v * kLanes);
      store(peak[v], peak_ + v * kLanes);
      total[v] = splat(0);
    }
    const AttentionBlock a = a_;
    for_rows(scores_, 0, count, [&](int64_t key, int64_t i, float* at) {
      if (i == 0) fetch(a.value + (first + key) * a.value_stride, a.value_depth);
      if (i == 0 && first + count + key < a.keys)
        fetch(a.key + (first + count + key) * a.key_stride, a.depth);
      const Vec weight = exp_nonpositive(load(at) - peak[i / kLanes]);
      total[i / kLanes] = total[i / kLanes] + weight;
      store(weight, at);
    });
#pragma GCC unroll 4
    for (int v = 0; v < kV; ++v) {
      store(hn::MulAdd(load(total_ + v * kLanes), load(rescale_ + v * kLanes), total[v]),
            total_ + v * kLanes);
    }
  }

  // guarded_attention gives zeros to a query that sees no key, which is right unless a value is not finite.
  bool has_blind_query() const {
    for (int64_t i = 0; a_.guarded && i < a_.queries; ++i) {
      if (!(total_[i] > 0)) return true;
    }
    return false;
  }

  // Returns whether they are all finite.
  bool write_results() {
    auto finite = hn::FirstN(kF, kLanes);
    for (int64_t i = 0; i < kWidth; i += kLanes) {
      const Vec total = load(total_ + i), share = splat(1) / total;
      auto kept = hn::FirstN(kF, HWY_MIN(a_.queries - i, kLanes));
      if (a_.guarded) kept = hn::And(kept, total > splat(0));
      for (float* at = sums_ + i; at < sums_ + a_.value_depth * kWidth; at += kWidth) {
        const Vec result = hn::IfThenElseZero(kept, load(at) * share);
        finite = hn::And(finite, hn::Abs(result) < splat(kInfinity));
        store(result, at);
      }
    }
    transpose_matrix(sums_, kWidth, a_.out, a_.out_stride, a_.value_depth, a_.queries);
    return hn::AllTrue(kF, finite);
  }

  const AttentionBlock& a_;
  float *queries_, *sums_, *scores_, *mask_;
  alignas(64) float peak_[kWidth], total_[kWidth], rescale_[kWidth];
};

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
  return hn::ReduceSum(kF, sum) + mask;
}

// One query by the definition: every key counts, and the weights are normalised before they meet the values.
// The scores are computed three times, so that they need no memory.
void attend_plainly(const AttentionBlock& a, int64_t row) {
  const auto score = [&](int64_t key) {
    if (key <= a.last_key + row) return score_of(a, row, key);
    return a.keep.data ? -kInfinity : score_of(a, row, key) - kInfinity;
  };
  float *out = a.out + row * a.out_stride, peak = kLowest, total = 0;
  const auto power = [&](int64_t key) { return hn::GetLane(exp_nonpositive(splat(score(key) - peak))); };
  for (int64_t key = 0; key < a.keys; ++key) peak = __builtin_fmaxf(peak, score(key));
  for (int64_t key = 0; key < a.keys; ++key) total += power(key);
  for_vectors(a.value_depth, [&](int64_t i, int64_t n) { store(splat(0), out + i, n); });
  for (int64_t key = 0; key < a.keys; ++key) {
    const Vec weight = splat(!a.guarded || total > 0 ? power(key) / total : 0);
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

template <int kV = kVectors>
bool attend_in_lanes(const AttentionBlock& block, float* scratch) {
  if constexpr (kV > 1) {
    if (block.queries <= (kV - 1) * kLanes) return attend_in_lanes<kV - 1>(block, scratch);
  }
  return Lanes<kV>(block, scratch).attend();
}

void attend(const AttentionBlock& block, float* scratch) {
  const bool few = block.queries * 4 <= kLanes;
  if (!few && attend_in_lanes(block, scratch)) return;
  for (int64_t row = 0; row < block.queries; ++row) {
    if (!few || !attend_one(block, row, scratch)) attend_plainly(block, row);
  }
}

}  // namespace

template <>
const AttentionKernels& table_for<AttentionKernels, kIsa>() {
  static constexpr AttentionKernels kTable{kLanes, kVectors * kLanes, attend};
  return kTable;
}

}  // namespace coreml_ep::cpu
