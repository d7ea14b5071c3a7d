// Flash attention. Queries stand in the lanes of 1 to 4 vectors. Both products then read keys and values one
// float at a time, where they lie, so nothing is packed, any head size suits, and the softmax needs no sum
// across lanes. Keys come in blocks whose scores fit the L1 cache, and the softmax is rescaled as its maximum
// grows. Those shortcuts, and skipping hidden keys, hold for values of ordinary size. Other blocks are
// computed again by the definition.
#include "cpu/kernels/attention.h"

#include "cpu/kernels/attention_rows.h"
#include "cpu/kernels/transpose.h"
#include "cpu/kernels/unroll.h"

namespace coreml_ep::cpu {
namespace {

constexpr int kVectors = kRegisters / 8, kRows = 6;  // a tile that fills the registers
constexpr int64_t kGroupQueries = kVectors * kLanes, kMostQueries = 128;

// Rows of b and c have a group's vectors. For scores, c[r] is the sum over i of a[r, i] * b[i].
// For values, it is c[r] * rescale + the sum over i of a[i, r] * b[i].
enum class Of : uint8_t { scores, values };
struct Product {
  const float* a;
  int64_t stride, depth;
  const float* b;
  float* c;
  const float* rescale = nullptr;  // null to overwrite c
};

template <Of kOf, int kV, int kR>
HWY_NOINLINE void multiply_tile(const Product& p, int64_t row) {
  const int64_t row_stride = kOf == Of::scores ? p.stride : 1, step = kOf == Of::scores ? 1 : p.stride;
  const float *a = p.a + row * row_stride, *b = p.b, *end = b + p.depth * kV * kLanes;
  Vec sums[kR * kV];
  unroll<kR * kV>([&](int i) COREML_EP_INLINE { sums[i] = splat(0); });
#pragma GCC unroll 2
  do {
    Vec columns[kV];
    unroll<kV>([&](int v) COREML_EP_INLINE { columns[v] = load(b + v * kLanes); });
    unroll<kR>([&](int r) COREML_EP_INLINE {
      const Vec factor = splat(a[r * row_stride]);
      unroll<kV>([&](int v) COREML_EP_INLINE {
        sums[r * kV + v] = hn::MulAdd(factor, columns[v], sums[r * kV + v]);
      });
    });
    a += step;
    b += kV * kLanes;
  } while (b != end);
  float* c = p.c + row * kV * kLanes;
  if (const float* rescale = p.rescale; kOf == Of::values && rescale) {
    unroll<kR * kV>([&](int i) COREML_EP_INLINE {
      sums[i] = hn::MulAdd(load(c + i * kLanes), load(rescale + i % kV * kLanes), sums[i]);
    });
  }
  unroll<kR * kV>([&](int i) COREML_EP_INLINE { store(sums[i], c + i * kLanes); });
}

// Calls meanwhile() before each tile.
template <Of kOf, int kV, class Meanwhile>
HWY_INLINE void multiply(const Product& p, int64_t rows, const Meanwhile& meanwhile) {
  int64_t row = 0;
  // Two tiles of 4 keep the multipliers busier than one of 6 and one of 2.
  for (; row + kRows <= rows && rows - row != 8; row += kRows) {
    meanwhile();
    multiply_tile<kOf, kV, kRows>(p, row);
  }
  for (; row + 4 <= rows; row += 4) multiply_tile<kOf, kV, 4>(p, row);
  if (rows - row == 3) multiply_tile<kOf, kV, 3>(p, row);
  if (rows - row == 2) multiply_tile<kOf, kV, 2>(p, row);
  if (rows - row == 1) multiply_tile<kOf, kV, 1>(p, row);
}

// The number of keys up to the last that any query sees. A query that sees none weighs them all.
int64_t keys_in_sight(const AttentionBlock& a) {
  constexpr float kHidden = -1e30F, kSeen = -1e20F;  // so far apart that the hidden key's weight is exactly 0
  const int64_t keys = HWY_MIN(a.keys, a.last_key + a.queries);
  if (!a.mask.data || a.mask.step == 0 || a.last_key + 1 < keys || a.window > 0) return keys;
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

// Highway's != is false for NaN on x86.
HWY_INLINE bool rows_equal(const float* first, int64_t stride, int64_t rows, int64_t size) {
  for (int64_t row = rows; stride != 0 && --row > 0;) {
    auto equal = hn::FirstN(kF, kLanes);
    for_vectors(size, [&](int64_t i, int64_t n) {
      equal = hn::And(equal, load(first + i, n) == load(first + row * stride + i, n));
    });
    if (!hn::AllTrue(kF, equal)) return false;
  }
  return true;
}

// The keys [first, end), with their values.
struct KeyBlock {
  int64_t first, end;
  const float* values;  // of the first key
  int64_t value_stride;
};

// The keys and values that are read next, which are fetched a few at a time between tiles.
struct Upcoming {
  const AttentionBlock& a;
  int64_t key, end, at_once;

  HWY_INLINE void fetch_some() {
    for (const int64_t stop = HWY_MIN(key + at_once, end); key < stop; ++key) {
      fetch(a.key + key * a.key_stride, a.depth);
      fetch(a.value + key * a.value_stride, a.value_depth);
    }
  }
};

// What a group of queries keeps from one block of keys to the next.
struct Group {
  AttentionBlock a;    // narrowed to the group
  int64_t first, end;  // the keys that it sees
  float *queries, *sums;
  alignas(64) float peak[kGroupQueries], total[kGroupQueries];
};

// The arithmetic on a group whose queries take kV vectors.
template <int kV>
class Lanes {
 public:
  // `scores` has room for two blocks of them.
  Lanes(Group& group, float* scores)
      : group_(group),
        a_(group.a),
        queries_(group.queries),
        sums_(group.sums),
        peak_(group.peak),
        total_(group.total),
        scores_(scores),
        mask_(scores + kKeys * kWidth) {}

  void start() {
    read_queries();
    for (int64_t i = 0; i < kWidth; i += kLanes) {
      store(splat(HWY_MAX(kLowest, a_.sink)), peak_ + i);
      store(splat(a_.sink == -kInfinity ? 0 : 1), total_ + i);
    }
  }

  void take(const KeyBlock& block, Upcoming& upcoming) {
    const int64_t first = HWY_MAX(block.first, group_.first), count = HWY_MIN(block.end, group_.end) - first;
    if (count <= 0) return;
    const auto fetch_some = [&]() COREML_EP_INLINE { upcoming.fetch_some(); };
    multiply<Of::scores, kV>({a_.key + first * a_.key_stride, a_.key_stride, a_.depth, queries_, scores_},
                             count, fetch_some);
    if (a_.softcap != 0) cap_scores(count);
    if (a_.mask.data) add_mask(first, count);
    hide_later_keys(first, count);
    if (a_.window > 0) discard_earlier_keys(first, count);
    exponentiate(count);
    for (int64_t row = 0; first + count == group_.end && row < a_.queries; ++row)
      fetch(a_.out + row * a_.out_stride, a_.value_depth);
    const float* values = block.values + (first - block.first) * block.value_stride;
    multiply<Of::values, kV>(
        {values, block.value_stride, count, scores_, sums_, first > group_.first ? rescale_ : nullptr},
        a_.value_depth, fetch_some);
  }

  // Returns whether the results can be trusted.
  bool finish() {
    const bool needs_all = a_.keep.data || a_.window > 0 || has_blind_query();
    return write_results() && is_ordinary_from(a_, needs_all ? 0 : group_.end);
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

  void discard_earlier_keys(int64_t first, int64_t count) {
    const int64_t oldest = a_.last_key - a_.window + 1 - first;  // that the first query sees
    for_rows(scores_, 0, HWY_MIN(oldest + kWidth, count), [&](int64_t key, int64_t i, float* at) {
      const auto old = hn::Iota(kF, static_cast<float>(i)) > splat(static_cast<float>(key - oldest));
      store(hn::IfThenElse(old, splat(-kInfinity), load(at)), at);
    });
  }

  HWY_FLATTEN void cap_scores(int64_t count) {
    for_rows(scores_, 0, count,
             [softcap = a_.softcap](int64_t, int64_t, float* at) { store(capped(load(at), softcap), at); });
  }

  // A NaN need not win the maximum: it reaches the result through the total.
  HWY_FLATTEN void exponentiate(int64_t count) {
    float* const scores = scores_;
    Vec peak[kV], total[kV];
    unroll<kV>([&](int v) { peak[v] = load(peak_ + v * kLanes); });
    int64_t key = 0;
    for (; key + 1 < count; key += 2) {
      const float* at = scores + key * kWidth;
      unroll<kV>([&](int v) {
        peak[v] = hn::Max(hn::Max(load(at + v * kLanes), load(at + kWidth + v * kLanes)), peak[v]);
      });
    }
    unroll<kV>([&](int v) {
      peak[v] = hn::Max(load(scores + (count - 1) * kWidth + v * kLanes), peak[v]);
      store(exp_nonpositive(load(peak_ + v * kLanes) - peak[v]), rescale_ + v * kLanes);
      store(peak[v], peak_ + v * kLanes);
      total[v] = splat(0);
    });
    constexpr int kBundled = Bundle::kSize % kV == 0 ? Bundle::kSize / kV : 0;  // keys in a bundle
    for (key = 0; kBundled > 0 && key + kBundled <= count; key += kBundled) {
      Bundle x = load_bundle(scores + key * kWidth);
      unroll<Bundle::kSize>([&](int i) { x.at[i] -= peak[i % kV]; });
      x = exp_nonpositive(x);
      store(x, scores + key * kWidth);
      unroll<Bundle::kSize>([&](int i) { total[i % kV] += x.at[i]; });
    }
    for_rows(scores, key, count, [&](int64_t, int64_t i, float* at) {
      const Vec weight = exp_nonpositive(load(at) - peak[i / kLanes]);
      total[i / kLanes] += weight;
      store(weight, at);
    });
    unroll<kV>([&](int v) {
      float* sum = total_ + v * kLanes;
      store(hn::MulAdd(load(sum), load(rescale_ + v * kLanes), total[v]), sum);
    });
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

  const Group& group_;
  const AttentionBlock& a_;
  float *queries_, *sums_, *peak_, *total_, *scores_, *mask_;
  alignas(64) float rescale_[kWidth];
};

// Calls body(lanes) with the narrowest Lanes that hold the group.
template <int kV = kVectors, class Body>
HWY_INLINE auto in_lanes(Group& group, float* scores, const Body& body) {
  if constexpr (kV > 1) {
    if (group.a.queries <= (kV - 1) * kLanes) return in_lanes<kV - 1>(group, scores, body);
  }
  return body(Lanes<kV>(group, scores));
}

// The group that starts at `row`. `scratch` is the whole block's.
void make_group(const AttentionBlock& block, int64_t row, float* scratch, Group& group) {
  AttentionBlock& a = group.a = block;
  a.queries = HWY_MIN(kGroupQueries, block.queries - row);
  a.query += row * a.query_stride;
  a.out += row * a.out_stride;
  if (a.mask.data) a.mask.data += row * a.mask.row_stride;
  if (a.keep.data) a.keep.data += row * a.keep.row_stride;
  a.last_key += row;
  group.end = keys_in_sight(a);
  group.first = a.window > 0 ? HWY_MAX(HWY_MIN(a.last_key - a.window + 1, group.end - 1), 0) : 0;
  group.queries = scratch + row * (a.depth + a.value_depth);
  group.sums = group.queries + kGroupQueries * a.depth;
}

// The products read values by columns. Rows that lie far apart would evict each other from the L1 cache.
void gather_values(KeyBlock& block, int64_t size, float* to) {
  for (int64_t key = 0; key < block.end - block.first; ++key) {
    const float* from = block.values + key * block.value_stride;
    for_vectors(size, [&](int64_t i, int64_t n) { store(load(from + i, n), to + key * size + i, n); });
  }
  block.values = to;
  block.value_stride = size;
}

void attend_in_groups(const AttentionBlock& a, float* scratch) {
  Group groups[kMostQueries / kGroupQueries];
  const int64_t count = (a.queries + kGroupQueries - 1) / kGroupQueries;
  float *scores = scratch + kMostQueries * (a.depth + a.value_depth),
        *values = scores + 2 * kKeys * kGroupQueries;
  const bool gathers =
      count > 1 && a.value_stride != a.value_depth && a.value_depth <= 2 * (kMostQueries - kGroupQueries);
  int64_t first = a.keys, end = 0;
  for (int64_t g = 0; g < count; ++g) {
    make_group(a, g * kGroupQueries, scratch, groups[g]);
    first = HWY_MIN(first, groups[g].first);
    end = HWY_MAX(end, groups[g].end);
  }
  const int64_t blocks = HWY_MAX((end - first + kKeys - 1) / kKeys, 1);
  const int64_t size = ((end - first + blocks - 1) / blocks + kRows - 1) / kRows * kRows;

  Upcoming upcoming{a, first, HWY_MIN(first + size, end), (size + count - 1) / count};
  for (int64_t row = 0; row < a.queries; ++row) fetch(a.query + row * a.query_stride, a.depth);
  for (int64_t g = 0; g < count; ++g) {
    upcoming.fetch_some();
    in_lanes(groups[g], scores, [](auto lanes) { lanes.start(); });
  }
  upcoming.at_once = (kRows + count - 1) / count;
  for (; first < end; first += size) {
    KeyBlock block{first, HWY_MIN(first + size, end), a.value + first * a.value_stride, a.value_stride};
    if (gathers) gather_values(block, a.value_depth, values);
    upcoming.key = block.end;
    upcoming.end = HWY_MIN(block.end + size, end);
    for (int64_t g = 0; g < count; ++g)
      in_lanes(groups[g], scores, [&](auto lanes) { lanes.take(block, upcoming); });
  }
  for (int64_t g = 0; g < count; ++g) {
    if (in_lanes(groups[g], scores, [](auto lanes) { return lanes.finish(); })) continue;
    for (int64_t row = 0; row < groups[g].a.queries; ++row) attend_plainly(groups[g].a, row);
  }
}

void attend(const AttentionBlock& a, float* scratch) {
  if (a.queries * 4 > kLanes || a.window > 0 || a.sink != -kInfinity) return attend_in_groups(a, scratch);
  for (int64_t row = 0; row < a.queries; ++row) {
    if (!attend_one(a, row, scratch)) attend_plainly(a, row);
  }
}

}  // namespace

template <>
const AttentionKernels& table_for<AttentionKernels, kIsa>() {
  static constexpr AttentionKernels kTable{kLanes, kGroupQueries, kMostQueries, attend};
  return kTable;
}

}  // namespace coreml_ep::cpu
