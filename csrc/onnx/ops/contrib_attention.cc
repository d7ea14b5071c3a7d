// The attention operators that ONNX Runtime's optimisers and model builders put into exports.
#include "mil/ops/elementwise.h"
#include "mil/ops/kv_cache.h"
#include "mil/ops/linear.h"
#include "mil/ops/tensor.h"
#include "onnx/ops/attention.h"
#include "onnx/ops/quantization.h"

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

  int64_t heads;
  float scale, filter;
  bool causal;
};

// Attention over queries, keys and values that stand side by side. The past is keys and values, stacked.
class SelfAttention {
 public:
  SelfAttention(Node& node, size_t mask)
      : masked_(node), sizes_(node.ints("qkv_hidden_sizes")), has_present_(node.has_output(1)) {
    if (!sizes_.empty() && sizes_.size() != 3) node.refuse("its qkv_hidden_sizes are not three");
    if (node.flag("do_rotary")) node.refuse("it rotates without tables");
    if (node.flag("past_present_share_buffer")) node.refuse("its past and present share a buffer");
    if (node.has_input(mask) && node.input(mask).shape && node.input(mask).shape->size() == 4) {
      node.refuse("its mask has rank 4");
    }
    node.ignore("rotary_embedding_dim");
  }

  Outputs operator()(Value projected, Value mask, Value past, Value bias) const {
    expect_rank(past, 5, "the past");
    const int64_t total = projected.dim(-1), size = sizes_.empty() ? total / 3 : sizes_[0];
    const auto part = [&](int64_t begin, int64_t end) {
      return split_heads(slice(projected, -1, begin, end), masked_.heads);
    };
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
  bool has_present_;
};

Emitter attention(Node& node) {
  return [attend = SelfAttention(node, /*mask=*/3)](Builder&, Inputs in) {
    expect_rank(in[1], 2, "the weights");
    const Value projected = dot(in[0], in[1]);
    return attend(in[2] ? projected + in[2] : projected, in[3], in[4], in[5]);
  };
}

Emitter quantized_attention(Node& node) {
  return [attend = SelfAttention(node, /*mask=*/5)](Builder&, Inputs in) {
    expect_rank(in[1], 2, "the weights");
    return attend(multiply_to_float(in[0], in[1], in[3], in[4], in[6], in[7], in[2]), in[5], in[8], {});
  };
}

// Part `index` of [B, S, heads, parts, size], as [B, S, heads * size].
Value unpack(Value packed, int64_t index) {
  expect_rank(packed, 5, "a packed input");
  return mil::reshape(slice(packed, 3, index, index + 1),
                      {packed.dim(0), packed.dim(1), packed.dim(2) * packed.dim(4)});
}

Emitter multi_head_attention(Node& node) {
  const MaskedHeads masked(node);
  if (node.has_input(8) || node.has_input(9)) node.refuse("its past and present share a buffer");
  const bool shows_scores = node.has_output(3);
  return [=](Builder&, Inputs in) -> Outputs {
    Values parts{in[0], in[1], in[2]};
    if (!in[1]) {
      parts = {unpack(in[0], 0), unpack(in[0], 1), unpack(in[0], 2)};
    } else if (!in[2]) {
      parts = {in[0], unpack(in[1], 0), unpack(in[1], 1)};
    }
    expect_rank(parts[0], 3, "the query");
    int64_t start = 0;
    for (Value& part : parts) {
      if (part.rank() == 4) continue;  // from a cache, with its bias
      if (in[3]) part = part + slice(in[3], 0, start, start + part.dim(-1));
      start += part.dim(-1);
      part = split_heads(part, masked.heads);
    }
    const Value key = after_past(in[6], parts[1]), value = after_past(in[7], parts[2]);
    const Attention attention = masked.attend(parts[0], key, value, in[6] ? in[6].dim(2) : 0, in[4], in[5]);
    if (!shows_scores) return {merge_heads(attention.output()), key, value};
    const Attention::Stages stages = attention.written_out();
    return {merge_heads(stages.output), key, value, stages.masked};
  };
}

class GroupQueryAttention {
 public:
  explicit GroupQueryAttention(Node& node)
      : heads_(node.require<int64_t>("num_heads")),
        groups_(node.require<int64_t>("kv_num_heads")),
        window_(node.integer("local_window_size", -1)),
        scale_(node.real("scale", 0)),
        softcap_(node.real("softcap", 0)),
        causal_(node.flag("causal", true)),
        rotary_(node.flag("do_rotary")),
        interleaved_(node.flag("rotary_interleaved")),
        smooth_(node.integer("smooth_softmax", 0) == 1) {
    node.needs_value(kTotalLength);
    if (heads_ < 1 || groups_ < 1) node.refuse("it has no heads");
    if (window_ == 0) node.refuse("its window is empty");
    if (rotary_ && !(node.has_input(kCos) && node.has_input(kSin))) node.refuse("it rotates without tables");
    if (node.has_input(kKey) != node.has_input(kValue)) node.refuse("it has only one of key and value");
    if (node.text("k_quant_type", "NONE") != "NONE" || node.text("v_quant_type", "NONE") != "NONE") {
      node.refuse("its cache is quantised");
    }
    if (node.flag("sliding_window_cache")) node.refuse("its cache holds only a window");
    if (node.integer("qk_output", 0) != 0 || node.has_output(3)) node.refuse("it outputs its scores");
    for (size_t i = kSink + 1; i < node.input_count(); ++i) {
      if (node.has_input(i)) node.refuse("its input ", node.input(i).name, " is not supported");
    }
    for (const char* name : {"qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon"}) node.ignore(name);
    node.ignore("kv_cache_bit_width");
  }

  Outputs operator()(Builder& b, Inputs in) const {
    auto [query, key, value] = projections(in);
    const int64_t batch = query.dim(0), length = query.dim(1), total = in[kTotalLength].integer();
    if (total < length) fail("total_sequence_length is ", total, ", but there are ", length, " new tokens");
    if (key.dim(1) != length) fail("there are ", length, " queries, but ", key.dim(1), " new keys");

    // The first prompt starts at 0 and may be padded. Later tokens end at their entry's length.
    const bool first = total == length;
    const Value lengths = mil::reshape(in[kLastPositions], {batch}) + 1;
    const Value kept = first ? full(like(lengths, 0), {batch}) : lengths - length;
    const Value positions = positions_from(first ? like(lengths, 0) : kept, length);
    if (rotary_) {
      Value rows = mil::reshape(positions, {positions.dim(0), length});
      if (const Value given = in[kPositions]) {
        expect_rank(given, 2, "position_ids");
        rows = first ? slice(slice(given, 0, 0, 1), 1, 0, 1) + arange(b, length, given.dtype())
                     : slice(given, 1, 0, length);
      }
      const auto table = [&](size_t i) {
        expect_rank(in[i], 2, "a rotary table");
        return unsqueeze(mil::gather(in[i], rows, 0), 2);
      };
      query = rotate(query, table(kCos), table(kSin), interleaved_);
      key = rotate(key, table(kCos), table(kSin), interleaved_);
    }

    const auto heads_first = [](Value x) { return mil::transpose(x, {0, 2, 1, 3}); };
    const auto extend = [&](Value past, Value fresh) {
      if (!past || past.count() == 0) {
        return first ? heads_first(fresh) : mil::extend_cache(heads_first(fresh), {}, kept, total);
      }
      return mil::extend_cache(heads_first(fresh), past, kept, std::max(total, past.dim(2)));
    };
    const Value keys = extend(in[kPastKey], key), values = extend(in[kPastValue], value);

    Attention attention(heads_first(query), slice(keys, 2, 0, total),
                        mil::clear_tail(slice(values, 2, 0, total), lengths), scale_);
    attention.softcap = softcap_;
    attention.discards = true;
    attention.sink = in[kSink] || !smooth_ ? in[kSink] : full(like(query, 0), {heads_});
    const Value last = positions_from(lengths - 1, 1);
    if (const Value bias = in[kBias]) {
      const Value inside = mil::less_equal(attention.key_positions(), last);
      attention.add_bias(mil::select(inside, slice(bias, -1, 0, total), like(bias, 0)));
    }
    if (first || !causal_) attention.allow_window(last, /*before=*/-1, /*after=*/0);  // hides the padding
    if (causal_) attention.causal_offset = total - length;
    const int64_t before = window_ < 0 || window_ >= total ? -1 : window_ - 1;
    if (causal_ && first && before >= 0) {
      return {merge_heads(attend_in_window(attention, positions, last, before)), keys, values};
    }
    if (causal_ && !first) attention.allow_window(positions, before, /*after=*/0);
    return {merge_heads(attention.output()), keys, values};
  }

 private:
  enum Input : uint8_t {
    kQuery,
    kKey,
    kValue,
    kPastKey,
    kPastValue,
    kLastPositions,
    kTotalLength,
    kCos,
    kSin,
    kPositions,
    kBias,
    kSink,
  };

  // A prompt's padding is queries too, and ONNX Runtime's two kernels treat them differently. Its flash
  // attention, which takes plain fp32, slides the window on until it is empty and the result is 0. The other
  // stops the window at the `last` token.
  static Value attend_in_window(Attention attention, Value positions, Value last, int64_t before) {
    const bool slides_on =
        attention.query.dtype() == DType::fp32 && attention.softcap == 0 && !attention.sink;
    const Value furthest = slides_on ? last + before : last;
    attention.allow_window(mil::minimum(positions, furthest), before, /*after=*/-1);
    const Value y = attention.output();
    return slides_on ? mil::select(mil::greater(positions, furthest), like(y, 0), y) : y;
  }

  // Each is [B, S, heads, size].
  std::array<Value, 3> projections(Inputs in) const {
    if (in[kKey]) {
      return {with_heads(in[kQuery], heads_), with_heads(in[kKey], groups_), with_heads(in[kValue], groups_)};
    }
    const Value all = with_heads(in[kQuery], heads_ + 2 * groups_);
    return {slice(all, 2, 0, heads_), slice(all, 2, heads_, heads_ + groups_),
            slice(all, 2, heads_ + groups_, all.dim(2))};
  }

  int64_t heads_, groups_, window_;
  float scale_, softcap_;
  bool causal_, rotary_, interleaved_, smooth_;
};

const Operators kOperators{
    {"com.microsoft.Attention", attention},
    {"com.microsoft.QAttention", quantized_attention},
    {"com.microsoft.MultiHeadAttention", multi_head_attention},
    {"com.microsoft.GroupQueryAttention", [](Node& node) { return GroupQueryAttention(node); }},
};

}  // namespace
}  // namespace coreml_ep::onnx
