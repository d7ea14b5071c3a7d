// The columns of a state never meet, so a strip of them goes through every token before the next strip does.
// A strip is four vectors wide: its sums stay in registers, and at a key size of 128 it fits the L1 cache.
// Between tokens it lies in the scratch, whose rows are adjacent and so do not compete for the cache's sets.
#include "cpu/kernels/linear_attention.h"

#include "cpu/kernels/unroll.h"

namespace coreml_ep::cpu {
namespace {

constexpr int kStripVectors = 4;
static_assert(kStripVectors * kLanes <= kStripColumns);

template <class T>
using Rows = HeadRecurrence::Rows<T>;

template <class T>
HWY_INLINE T* row(const Rows<T>& rows, int64_t index) {
  return rows.first + index * rows.stride;
}

// sums = the sum over i of weight(i) times row i of the strip. Each vector has `lanes` lanes.
template <int kVectors, class Weight>
HWY_INLINE void weigh_rows(Rows<const float> strip, int64_t rows, int64_t lanes, const Weight& weight,
                           Vec* sums) {
  unroll<kVectors>([&](int v) COREML_EP_INLINE { sums[v] = splat(0); });
  for (int64_t i = 0; i < rows; ++i) {
    const Vec factor = weight(i);
    unroll<kVectors>([&](int v) COREML_EP_INLINE {
      sums[v] = hn::MulAdd(factor, load(row(strip, i) + v * kLanes, lanes), sums[v]);
    });
  }
}

// Takes the strip at `column` through token t.
template <int kVectors>
HWY_INLINE void advance(const HeadRecurrence& h, int64_t t, int64_t column, int64_t lanes,
                        Rows<const float> from, Rows<float> to) {
  const float *query = row(h.queries, t), *key = row(h.key, t), *decay = row(h.decay, t);
  const int64_t rows = h.key_size, decay_step = h.decay_step;
  Vec update[kVectors], sums[kVectors];
  const auto put = [&](const Vec* vectors, float factor, float* out) COREML_EP_INLINE {
    unroll<kVectors>(
        [&](int v) COREML_EP_INLINE { store(vectors[v] * splat(factor), out + column + v * kLanes, lanes); });
  };

  unroll<kVectors>([&](int v)
                       COREML_EP_INLINE { update[v] = load(row(h.value, t) + column + v * kLanes, lanes); });
  if (h.beta.first != nullptr) {
    const auto decayed_key = [&](int64_t i)
                                 COREML_EP_INLINE { return splat(key[i]) * splat(decay[i * decay_step]); };
    weigh_rows<kVectors>(from, rows, lanes, decayed_key, sums);
    unroll<kVectors>([&](int v)
                         COREML_EP_INLINE { update[v] = splat(*row(h.beta, t)) * (update[v] - sums[v]); });
  }
  if (h.updates.first != nullptr) put(update, 1, row(h.updates, t));

  // The first query reads each row as it is written.
  unroll<kVectors>([&](int v) COREML_EP_INLINE { sums[v] = splat(0); });
  for (int64_t i = 0; i < rows; ++i) {
    const Vec kept = splat(decay[i * decay_step]), k = splat(key[i]), q = splat(query[i]);
    unroll<kVectors>([&](int v) COREML_EP_INLINE {
      const Vec next = hn::MulAdd(k, update[v], kept * load(row(from, i) + v * kLanes, lanes));
      store(next, row(to, i) + v * kLanes, lanes);
      sums[v] = hn::MulAdd(q, next, sums[v]);
    });
  }
  put(sums, h.scale, row(h.outputs, t));

  for (int64_t reader = 1; reader < h.readers; ++reader) {
    const auto next_query = [&](int64_t i) COREML_EP_INLINE { return splat(query[reader * rows + i]); };
    weigh_rows<kVectors>({to.first, to.stride}, rows, lanes, next_query, sums);
    put(sums, h.scale, row(h.outputs, t) + reader * h.value_size);
  }
}

template <int kVectors>
HWY_INLINE void run_strip(const HeadRecurrence& h, int64_t column, int64_t lanes) {
  Rows<const float> from{h.state + column, h.value_size};
  for (int64_t t = 0; t < h.tokens; ++t) {
    const Rows<float> to = t + 1 < h.tokens ? Rows<float>{h.scratch, kVectors * kLanes}
                                            : Rows<float>{h.last_state + column, h.value_size};
    advance<kVectors>(h, t, column, lanes, from, to);
    from = {to.first, to.stride};
  }
}

void run_head(const HeadRecurrence& h) {
  int64_t column = 0;
  const auto has = [&](int vectors) { return column + vectors * kLanes <= h.value_size; };
  for (; has(kStripVectors); column += kStripVectors * kLanes) run_strip<kStripVectors>(h, column, kLanes);
  for (; has(2); column += 2 * kLanes) run_strip<2>(h, column, kLanes);
  for (; has(1); column += kLanes) run_strip<1>(h, column, kLanes);
  if (column < h.value_size) run_strip<1>(h, column, h.value_size - column);
}

}  // namespace

template <>
const LinearAttentionKernels& table_for<LinearAttentionKernels, kIsa>() {
  static constexpr LinearAttentionKernels kTable{run_head};
  return kTable;
}

}  // namespace coreml_ep::cpu
