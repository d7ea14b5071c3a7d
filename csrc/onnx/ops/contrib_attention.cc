// The attention operators that ONNX Runtime's optimisers and model builders put into exports.
#include <cfloat>

#include "mil/ops/elementwise.h"
#include "mil/ops/linear.h"
#include "mil/ops/tensor.h"
#include "onnx/ops/attention.h"
#include "onnx/ops/quantization.h"
#include "onnx/vocabulary.h"

namespace coreml_ep::onnx {
namespace {

// What Attention and MultiHeadAttention share.
struct MaskedHeads {
  explicit MaskedHeads(Node& node)
      : heads(node.require<int64_t>("num_heads")),
        scale(node.real("scale", 0)),
        filter(node.real("mask_filter_value", -10000)),
        causal(node.flag("unidirectional")) {}

  // A vector holds each entry's number of keys, and then perhaps each entry's first key. Any other mask is
  // [B, T] or [B, S, T], with 0 for a hidden key.
  void apply_mask(Attention& attention, Value mask) const {
    const int64_t batch = attention.query.dim(0);
    if (mask.rank() != 1) {
      if (mask.rank() == 2) mask = unsqueeze(mask, 1);
      expect_rank(mask, 3, "a mask for each query");
      return attention.allow(mil::greater(unsqueeze(mask, 1), like(mask, 0)), filter);
    }
    const auto part = [&](int64_t i) {
      return positions_from(slice(mask, 0, i * batch, (i + 1) * batch), 1);
    };
    Value visible = mil::less(attention.key_positions(), part(0));
    if (mask.count() == 2 * batch) {
      visible = mil::logical_and(visible, mil::greater_equal(attention.key_positions(), part(1)));
    }
    attention.allow(visible, filter);
  }

  Attention attend(Value query, Value key, Value value, int64_t past, Value mask, Value bias) const {
    Attention attention(query, key, value, scale);
    if (mask) apply_mask(attention, mask);
    attention.add_bias(bias);
    if (causal && query.dim(2) > 1) attention.causal_offset = past;
    return attention;
  }

  // The same for caches that have room after their first `past` rows, which is data, and hold `added` more.
  Value attend_to_cache(Value query, Value keys, Value values, Value past, int64_t added, Value mask,
                        Value bias) const {
    const int64_t rows = bias ? bias.dim(-1) : mask && mask.rank() > 1 ? mask.dim(-1) : keys.dim(2);
    Attention attention(query, slice(keys, 2, 0, rows), slice(values, 2, 0, rows), scale);
    if (mask) apply_mask(attention, mask);
    attention.add_bias(bias);
    return attention.over_cache(keys, values, past, past + added, causal, /*window=*/0);
  }

  int64_t heads;
  float scale, filter;
  bool causal;
};

// The one number of past_sequence_length, for each of `count` entries.
Value past_lengths(Value length, int64_t count) {
  if (!length || length.count() != 1) fail("a shared past needs one number as past_sequence_length");
  return full(mil::reshape(length, {}), {count});
}

// Attention over queries, keys and values that stand side by side. The past is keys and values, stacked.
class SelfAttention {
 public:
  SelfAttention(Node& node, size_t mask)
      : masked_(node),
        sizes_(node.ints("qkv_hidden_sizes")),
        has_present_(node.has_output(1)),
        shares_buffer_(node.flag("past_present_share_buffer")) {
    if (!sizes_.empty() && sizes_.size() != 3) node.refuse("its qkv_hidden_sizes are not three");
    // ONNX Runtime's Attention fails with this flag, and its QAttention ignores it.
    if (node.flag("do_rotary") && node.op_type() == "Attention") node.refuse("it rotates without tables");
    if (node.has_input(mask) && node.input(mask).shape && node.input(mask).shape->size() == 4) {
      node.refuse("its mask has rank 4");
    }
    node.ignore("rotary_embedding_dim");
  }

  Outputs operator()(Value projected, Value mask, Value past, Value bias = {}, Value past_length = {}) const {
    expect_rank(past, 5, "the past");
    const int64_t total = projected.dim(-1), size = sizes_.empty() ? total / 3 : sizes_[0];
    const auto part = [&](int64_t begin, int64_t end) {
      return split_heads(slice(projected, -1, begin, end), masked_.heads);
    };
    if (shares_buffer_ && past) {
      const Value fresh =
          mil::concat({unsqueeze(part(size, 2 * size), 0), unsqueeze(part(2 * size, total), 0)}, 0);
      const Value present = write_rows(past, fresh, past_lengths(past_length, 2), /*axis=*/3);
      const auto half = [&](int64_t i) { return squeeze(slice(present, 0, i, i + 1), 0); };
      const Value y = masked_.attend_to_cache(
          part(0, size), half(0), half(1), past_lengths(past_length, past.dim(1)), fresh.dim(3), mask, bias);
      return {merge_heads(y), present};
    }
    const auto earlier = [&](int64_t i) { return past ? squeeze(slice(past, 0, i, i + 1), 0) : Value(); };
    const Value key = after_past(earlier(0), part(size, 2 * size));
    const Value value = after_past(earlier(1), part(2 * size, total));
    const Value y = masked_.attend(part(0, size), key, value, past ? past.dim(3) : 0, mask, bias).output();
    if (!has_present_) return merge_heads(y);
    return {merge_heads(y), mil::concat({unsqueeze(key, 0), unsqueeze(value, 0)}, 0)};
  }

 private:
  MaskedHeads masked_;
  Ints sizes_;
  bool has_present_, shares_buffer_;
};

Emitter attention(Node& node) {
  return [attend = SelfAttention(node, /*mask=*/3)](Builder&, Inputs in) {
    expect_rank(in[1], 2, "the weights");
    const Value projected = dot(in[0], in[1]);
    return attend(in[2] ? projected + in[2] : projected, in[3], in[4], in[5], in[6]);
  };
}

Emitter quantized_attention(Node& node) {
  return [attend = SelfAttention(node, /*mask=*/5)](Builder&, Inputs in) {
    expect_rank(in[1], 2, "the weights");
    return attend(multiply_to_float(in[0], in[1], in[3], in[4], in[6], in[7], in[2]), in[5], in[8]);
  };
}

// Part `index` of [B, S, heads, parts, size], as [B, S, heads * size].
Value unpack(Value packed, int64_t index) {
  expect_rank(packed, 5, "a packed input");
  return mil::reshape(slice(packed, 3, index, index + 1),
                      {packed.dim(0), packed.dim(1), packed.dim(2) * packed.dim(4)});
}

// In a beam search, each earlier row of a cache lies in the beam that `beams` [B / W, W, C] names.
Value follow_beams(Value cache, Value beams, Value past) {
  expect_rank(beams, 3, "cache_indirection");
  Builder& b = cache.builder();
  const int64_t batch = cache.dim(0), heads = cache.dim(1), rows = cache.dim(2), width = beams.dim(1);
  if (beams.dim(0) * width != batch || beams.dim(2) != rows)
    fail("cache_indirection ", beams.shape(), " does not fit the cache ", cache.shape());
  if (width == 1) return cache;
  const Value row = arange(b, rows), own = along_axis(arange(b, batch), 0, 3);
  const Value named =
      mil::reshape(beams + along_axis(arange(b, beams.dim(0)) * width, 0, 3), {batch, 1, rows});
  const Value entry = mil::select(mil::less(row, along_axis(past, 0, 3)), named, own);
  return mil::gather(flatten_at(cache, 3), (entry * heads + unsqueeze(arange(b, heads), 1)) * rows + row, 0);
}

// MultiHeadAttention and DecoderMaskedMultiHeadAttention have these in different orders.
struct HeadOperands {
  Value query, key, value, projection_bias, mask, bias, past_key, past_value, past_length, beams;
};

Outputs attend_by_heads(const MaskedHeads& masked, const HeadOperands& in, bool shows_scores) {
  Values parts{in.query, in.key, in.value};
  if (!in.key) {
    parts = {unpack(in.query, 0), unpack(in.query, 1), unpack(in.query, 2)};
  } else if (!in.value) {
    parts = {in.query, unpack(in.key, 0), unpack(in.key, 1)};
  }
  expect_rank(parts[0], 3, "the query");
  int64_t start = 0;
  for (Value& part : parts) {
    if (part.rank() == 4) continue;  // from a cache, with its bias
    if (in.projection_bias) part = part + slice(in.projection_bias, 0, start, start + part.dim(-1));
    start += part.dim(-1);
    part = split_heads(part, masked.heads);
  }
  const auto with_scores = [](const Attention& attention, Value present_key, Value present_value) {
    const Attention::Stages stages = attention.written_out();
    // ONNX Runtime hides a later key with the lowest number, not with infinity.
    const Value scores =
        attention.is_causal() ? mil::maximum(stages.masked, like(stages.masked, -FLT_MAX)) : stages.masked;
    return Outputs{merge_heads(stages.output), present_key, present_value, scores};
  };
  if (in.past_key && in.past_length) {
    const Value past = past_lengths(in.past_length, parts[0].dim(0));
    const Value keys = write_rows(in.past_key, parts[1], past, /*axis=*/2);
    const Value values = write_rows(in.past_value, parts[2], past, /*axis=*/2);
    const auto seen = [&](Value cache) {
      return in.beams && parts[0].dim(2) == 1 ? follow_beams(cache, in.beams, past) : cache;
    };
    const int64_t added = parts[1].dim(2);
    if (shows_scores) {
      const int64_t earlier = in.past_length.integer();
      if (earlier < 0 || earlier + added > keys.dim(2))
        fail("a cache of ", keys.dim(2), " rows cannot take ", added, " after ", earlier);
      const auto in_use = [&](Value cache) { return slice(seen(cache), 2, 0, earlier + added); };
      return with_scores(masked.attend(parts[0], in_use(keys), in_use(values), earlier, in.mask, in.bias),
                         keys, values);
    }
    const Value y = masked.attend_to_cache(parts[0], seen(keys), seen(values), past, added, in.mask, in.bias);
    return {merge_heads(y), keys, values};
  }
  const Value key = after_past(in.past_key, parts[1]), value = after_past(in.past_value, parts[2]);
  const Attention attention =
      masked.attend(parts[0], key, value, in.past_key ? in.past_key.dim(2) : 0, in.mask, in.bias);
  return shows_scores ? with_scores(attention, key, value)
                      : Outputs{merge_heads(attention.output()), key, value};
}

// Whether the node outputs its scores. The length of a shared past then decides their shape.
bool shows_scores(Node& node, size_t past, size_t past_length) {
  if (node.has_input(past) != node.has_input(past + 1)) node.refuse("it has only one past");
  if (node.has_output(3) && node.has_input(past)) node.needs_value(past_length);
  return node.has_output(3);
}

Emitter multi_head_attention(Node& node) {
  return [masked = MaskedHeads(node), scores = shows_scores(node, /*past=*/6, /*past_length=*/8)](Builder&,
                                                                                                  Inputs in) {
    return attend_by_heads(masked, {in[0], in[1], in[2], in[3], in[4], in[5], in[6], in[7], in[8], in[9]},
                           scores);
  };
}

Emitter decoder_masked_attention(Node& node) {
  if (!node.has_input(1) || !node.has_input(2)) node.refuse("its keys and values are packed");
  if (node.flag("past_present_share_buffer") != node.has_input(5) ||
      (node.has_input(5) && !node.has_input(7)))
    node.refuse("it needs a past exactly if that shares its buffer, and then its length");
  node.ignore("output_qk");
  return [masked = MaskedHeads(node), scores = shows_scores(node, /*past=*/5, /*past_length=*/7)](Builder&,
                                                                                                  Inputs in) {
    return attend_by_heads(masked, {in[0], in[1], in[2], in[10], in[3], in[4], in[5], in[6], in[7], in[9]},
                           scores);
  };
}

const Operators kOperators{
    {"com.microsoft.Attention", attention},
    {"com.microsoft.QAttention", quantized_attention},
    {"com.microsoft.MultiHeadAttention", multi_head_attention},
    {"com.microsoft.DecoderMaskedMultiHeadAttention", decoder_masked_attention},
};

}  // namespace
}  // namespace coreml_ep::onnx
