// Attention for one head and a few queries, without storing more than a block of its scores.
#pragma once

#include <cstdint>

namespace coreml_ep::cpu {

// Rows are dense, and strides count floats.
struct AttentionBlock {
  int64_t queries, keys, depth, value_depth;
  const float *query, *key, *value, *mask;
  float* out;
  int64_t query_stride, key_stride, value_stride, out_stride;
  int64_t mask_row_stride, mask_step;  // 0 where the mask broadcasts
  float scale;
  int64_t last_key;  // that the first query sees; each further query sees one more
  bool guarded;      // NaN weights count as zeros
};

struct AttentionKernels {
  static constexpr int64_t kKeys = 96;  // in a block of scores
  int64_t lanes, most_queries;
  // `scratch` is aligned, and holds (depth + value_depth + 2 kKeys) * most_queries floats.
  void (*attend)(const AttentionBlock& block, float* scratch);
};

}  // namespace coreml_ep::cpu
