// Flash attention for one head and a block of queries: only one block of scores is stored at a time.
#pragma once

#include <cstdint>

namespace coreml_ep::cpu {

struct AttentionMask {
  const float* data;         // may be null
  int64_t row_stride, step;  // 0 where it broadcasts
};

// Rows are dense, and strides count floats.
struct AttentionBlock {
  int64_t queries, keys, depth, value_depth;
  const float *query, *key, *value;
  float* out;
  int64_t query_stride, key_stride, value_stride, out_stride;
  AttentionMask mask, keep;  // as for mil::attention
  float scale;
  int64_t last_key;  // that the first query sees; each further query sees one more
  bool guarded;      // NaN weights count as zeros
  // The keys and values from this index on are known to be of ordinary size. It starts at `keys`, and the
  // blocks that read these keys share it, so that each key is checked once.
  int64_t* ordinary_from;
  float softcap = 0;               // if not 0, a score is softcap * tanh(score / softcap) before the mask
  float sink = -__builtin_inff();  // one more score in each softmax, which has no value
  int64_t window = 0;              // if not 0, a query discards all but the last so many keys that it sees
  bool blind_gives_zeros = false;  // for a query whose scores are all -inf
};

struct AttentionKernels {
  static constexpr int64_t kKeys = 96;  // in a block of scores
  int64_t lanes;
  // Queries go through the products in groups, and a block's groups share each fetch of keys and values.
  int64_t group_queries, most_queries;
  // `scratch` is aligned, and holds (depth + value_depth + 2 kKeys) * most_queries floats.
  void (*attend)(const AttentionBlock& block, float* scratch);
};

}  // namespace coreml_ep::cpu
