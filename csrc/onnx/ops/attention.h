// What the attention operators share: heads, masks, rotary positions and the product itself.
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
Value after_past(Value past, Value x);  // joined along the sequence; `past` may be null

// Turns pairs of the first 2 * cos.dim(-1) elements of each head. The tables have x's rank and broadcast.
Value rotate(Value x, Value cos, Value sin, bool interleaved);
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
  Value keep() const;      // as for mil::attention

  // The scores [B, H, S, T] after each stage, and the result.
  struct Stages {
    Value scaled, capped, masked, weights, output;
  };
  Stages written_out() const;
  Value output() const;  // as one op if there is no soft cap or sink

  Value query, key, value;
  double scale;
  double softcap = 0;
  bool discards = false;  // the scores that `allow` and `causal_offset` hide count for nothing, even if NaN
  Value kept;             // with `discards`: where `allow` leaves the scores
  Value bias;             // rank 4, added to the scores
  Value sink;             // [H]: one more score in each softmax, which has no value
  std::optional<int64_t> causal_offset;  // query i sees the keys up to i + offset
};

}  // namespace coreml_ep::onnx
