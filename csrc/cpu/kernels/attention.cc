// Queries stand in the lanes of 1 to 4 vectors. Both products then read keys and values one float at a time,
// where they lie, so nothing is packed, any head size suits, and the softmax needs no sum across lanes.
// Keys come in blocks whose scores fit the first cache, and the softmax is rescaled as its maximum grows.
#include "cpu/kernels/attention.h"

#include "cpu/kernels/functions.h"
#include "cpu/kernels/transpose.h"

namespace coreml_ep::cpu {
namespace {

constexpr int kVectors = kIsa == Isa::avx512 || HWY_ARCH_ARM_A64 ? 4 : 2, kRows = 6;  // fill the registers
constexpr int64_t kKeys = AttentionKernels::kKeys;
constexpr float kLowest = -__FLT_MAX__;

// c[r] = c[r] * keep + the sum over i of a[r, i] * b[i]. Rows of b and c have kV vectors.
struct Product {
  const float* a;
  int64_t row_stride, step, depth;
  const float* b;
  float* c;
  const float* keep;  // null to overwrite c
};

template <int kV, int kR>
HWY_NOINLINE void multiply_tile(const Product& p, int64_t row) {
  float* c = p.c + row * kV * kLanes;
  const float *a = p.a + row * p.row_stride, *b = p.b;
  const int64_t row_stride = p.row_stride, step = p.step;
  Vec sums[kR][kV];
#pragma GCC unroll 24
  for (int i = 0; i < kR * kV; ++i) {
    sums[i / kV][i % kV] = p.keep ? load(c + i * kLanes) * load(p.keep + i % kV * kLanes) : splat(0);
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
  if (!a.mask || a.mask_step == 0 || a.last_key + 1 < keys) return keys;
  int64_t needed = 1;
  for (int64_t row = a.mask_row_stride ? a.queries : 1; row-- > 0 && needed < keys;) {
    const float* mask = a.mask + row * a.mask_row_stride;
    int64_t end = keys;
    while (end > kLanes && hn::AllTrue(kF, load(mask + end - kLanes) <= splat(kHidden))) end -= kLanes;
    while (end > 1 && mask[end - 1] <= kHidden) --end;
    needed = mask[end - 1] > kSeen ? HWY_MAX(needed, end) : keys;
  }
  return needed;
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

  void attend() {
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
      if (a_.mask) add_mask(first, count);
      hide_later_keys(first, count);
      exponentiate(first, count);
      const float* values = a_.value + first * a_.value_stride;
      multiply<kV>({values, 1, a_.value_stride, count, scores_, sums_, first > 0 ? keep_ : nullptr},
                   a_.value_depth);
    }
    write_results();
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
    const float *mask = a_.mask + first * a_.mask_step, *moved = mask_;
    const int64_t step = a_.mask_step;
    if (rows_equal(mask, a_.mask_row_stride, a_.queries, step ? count : 1)) {  // as with padding
      int64_t plain = 0;
      while (plain < count && mask[plain * step] == 0) ++plain;
      return for_rows(scores_, plain, count, [&](int64_t key, int64_t, float* at) {
        store(load(at) + splat(mask[key * step]), at);
      });
    }
    into_lanes(mask, a_.mask_row_stride, mask_, step ? count : 1);
    for_rows(scores_, 0, count, [&](int64_t key, int64_t i, float* at) {
      store(load(at) + load(moved + key * step * kWidth + i), at);
    });
  }

  void hide_later_keys(int64_t first, int64_t count) {
    const int64_t seen_by_all = a_.last_key + 1 - first;
    for_rows(scores_, HWY_MAX(seen_by_all, 0), count, [&](int64_t key, int64_t i, float* at) {
      const auto hidden = hn::Iota(kF, static_cast<float>(i)) <= splat(static_cast<float>(key - seen_by_all));
      store(hn::IfThenElse(hidden, splat(-kInfinity), load(at)), at);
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
      store(exp_nonpositive(load(peak_ + v * kLanes) - peak[v]), keep_ + v * kLanes);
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
      store(hn::MulAdd(load(total_ + v * kLanes), load(keep_ + v * kLanes), total[v]), total_ + v * kLanes);
    }
  }

  void write_results() {
    for (int64_t i = 0; i < kWidth; i += kLanes) {
      const Vec total = load(total_ + i), share = splat(1) / total;
      const auto kept = a_.guarded ? total > splat(0) : hn::FirstN(kF, kLanes);
      for (float* at = sums_ + i; at < sums_ + a_.value_depth * kWidth; at += kWidth) {
        store(hn::IfThenElseZero(kept, load(at) * share), at);
      }
    }
    transpose_matrix(sums_, kWidth, a_.out, a_.out_stride, a_.value_depth, a_.queries);
  }

  const AttentionBlock& a_;
  float *queries_, *sums_, *scores_, *mask_;
  alignas(64) float peak_[kWidth], total_[kWidth], keep_[kWidth];
};

// A lone query, as in decoding, would fill one lane. Here the head's depth fills them.
void attend_one(const AttentionBlock& a, int64_t row, float* scratch) {
  const float *query = a.query + row * a.query_stride,
              *mask = a.mask ? a.mask + row * a.mask_row_stride : nullptr;
  float *out = a.out + row * a.out_stride, peak = kLowest, total = 0;
  const int64_t keys = HWY_MIN(a.keys, a.last_key + row + 1);
  for (int64_t first = 0; first < keys; first += kKeys) {
    const int64_t count = HWY_MIN(kKeys, keys - first);
    const float before = peak, *values = a.value + first * a.value_stride;
    for (int64_t j = 0; j < count; ++j) {
      const float* key = a.key + (first + j) * a.key_stride;
      fetch(values + j * a.value_stride, a.value_depth);
      Vec sum = splat(0);
      for_vectors(a.depth,
                  [&](int64_t i, int64_t n) { sum = hn::MulAdd(load(query + i, n), load(key + i, n), sum); });
      scratch[j] = hn::ReduceSum(kF, sum) * a.scale + (mask ? mask[(first + j) * a.mask_step] : 0);
      peak = scratch[j] > peak ? scratch[j] : peak;
    }
    const Vec keep = exp_nonpositive(splat(before - peak));
    Vec sum = splat(0);
    for_vectors(count, [&](int64_t j, int64_t n) {
      const Vec weight =
          hn::IfThenElseZero(hn::FirstN(kF, n), exp_nonpositive(load(scratch + j, n) - splat(peak)));
      store(weight, scratch + j);
      sum = sum + weight;
    });
    total = total * hn::GetLane(keep) + hn::ReduceSum(kF, sum);
    for_vectors(a.value_depth, [&](int64_t i, int64_t n) {
      Vec even = first > 0 ? load(out + i, n) * keep : splat(0), odd = splat(0);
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
  const bool kept = !a.guarded || total > 0;
  for_vectors(a.value_depth, [&](int64_t i, int64_t n) {
    store(kept ? load(out + i, n) / splat(total) : splat(0), out + i, n);
  });
}

template <int kV = kVectors>
void attend_in_lanes(const AttentionBlock& block, float* scratch) {
  if constexpr (kV > 1) {
    if (block.queries <= (kV - 1) * kLanes) return attend_in_lanes<kV - 1>(block, scratch);
  }
  Lanes<kV>(block, scratch).attend();
}

void attend(const AttentionBlock& block, float* scratch) {
  if (block.queries * 4 > kLanes) return attend_in_lanes(block, scratch);
  for (int64_t row = 0; row < block.queries; ++row) attend_one(block, row, scratch);
}

}  // namespace

template <>
const AttentionKernels& table_for<AttentionKernels, kIsa>() {
  static constexpr AttentionKernels kTable{kLanes, kVectors * kLanes, attend};
  return kTable;
}

}  // namespace coreml_ep::cpu
