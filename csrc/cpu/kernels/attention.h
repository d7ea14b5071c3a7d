// Flash attention for one head and a few queries: only one block of scores is stored at a time.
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
};

struct AttentionKernels {
  static constexpr int64_t kKeys = 96;  // in a block of scores
  int64_t lanes, most_queries;
  // `scratch` is aligned, and holds (depth + value_depth + 2 kKeys) * most_queries floats.
  void (*attend)(const AttentionBlock& block, float* scratch);
};

}  // namespace coreml_ep::cpu
