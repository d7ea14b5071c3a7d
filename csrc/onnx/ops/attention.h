// What the attention operators share: heads, masks, caches and the product itself.
// Tensors with heads are [batch, heads, sequence, size] unless a comment says otherwise.
#pragma once

#include <limits>

#include "onnx/node.h"

namespace coreml_ep::onnx {

inline constexpr double kMasked = -std::numeric_limits<double>::infinity();

void expect_rank(Value x, int64_t rank, const char* name);
Value with_heads(Value x, int64_t heads);   // [B, S, heads * size] as [B, S, heads, size]
Value split_heads(Value x, int64_t heads);  // the same, with the heads before the sequence
Value merge_heads(Value x);
// Query, key and value as [B, S, heads or groups, size]. Without a key, `query` holds all three side by side.
std::array<Value, 3> grouped_heads(Value query, Value key, Value value, int64_t heads, int64_t groups);
Value after_past(Value past, Value x);  // joined along the sequence; `past` may be null

// `cache` with `rows` written along `axis`, from starts[i] on in entry i of its first axis. With `circular`
// they wrap around. The CPU back end does it in place where past and present are one buffer.
Value write_rows(Value cache, Value rows, Value starts, int64_t axis, bool circular = false);

// The positions [B or 1, 1, count, 1] that follow int32 starts of shape [B] or [].
Value positions_from(Value starts, int64_t count);

struct Attention {
  Attention(Value query, Value key, Value value, double scale);  // a scale of 0 means 1 / sqrt(size)

  void add_bias(Value term);
  void allow(Value condition, double otherwise = kMasked);
  // Lets each query see this many keys before and after its position. -1 is no limit.
  void allow_window(Value positions, int64_t before, int64_t after);
  Value key_positions() const;
  bool is_causal() const;  // whether `causal_offset` hides any key

  // The scores [B, H, S, T] after each stage, and the result.
  struct Stages {
    Value scaled, capped, masked, weights, output;
  };
  Stages written_out() const;
  Value output() const;  // as one op if there is no soft cap
  // The output where `key` and `value` are the first rows of caches, of which each entry uses only `lengths`.
  // The other arguments are as for mil::cached_attention, and replace `causal_offset`.
  Value over_cache(Value keys, Value values, Value starts, Value lengths, bool causal, int64_t window) const;

  Value query, key, value;
  double scale;
  double softcap = 0;
  Value bias;                            // rank 4, added to the scores
  std::optional<int64_t> causal_offset;  // query i sees the keys up to i + offset
};

}  // namespace coreml_ep::onnx
