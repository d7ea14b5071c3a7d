// GroupQueryAttention, the attention of language models: norms and rotary positions on the new queries and
// keys, a KV cache that may be quantised or hold only a window, and attention to it.
#include "onnx/ops/group_query_attention.h"

#include <cmath>

#include "mil/ops/kv_cache.h"
#include "mil/ops/reduction.h"
#include "mil/ops/rotary.h"
#include "mil/ops/shown_attention.h"
#include "mil/ops/tensor.h"
#include "onnx/ops/attention.h"

namespace coreml_ep::onnx {
namespace {

using enum GroupQuery::Input;

// A scale for each element of each head: [G, D].
Value scale_table(Value scale, int64_t groups, int64_t depth) {
  if (scale.count() == 1) return mil::full(mil::reshape(scale, {}), {groups, depth});
  if (scale.count() != groups * depth)
    fail("the scales ", scale.shape(), " do not fit ", groups, " heads of ", depth, " elements");
  return mil::reshape(scale, {groups, depth});
}

// Rows [B, G, S, D] as a cache of this type stores them. ONNX Runtime takes a scale of 0 for 1.
Value quantize_rows(Value rows, Value scale, DType dtype) {
  const Value inverse = mil::select(mil::equal(scale, like(scale, 0)), like(scale, 1), 1 / scale);
  const Value steps = mil::round(mil::cast(rows, DType::fp32) * unsqueeze(inverse, 1));
  if (dtype == DType::int8) return mil::cast(mil::clip(steps, -128, 127), dtype);
  const Value halves = mil::clip(steps, -8, 7) + 8;
  const auto every_other = [&](int64_t first) {
    return slice(halves, 3, first, halves.dim(3), /*stride=*/2);
  };
  return mil::cast(every_other(0) + every_other(1) * 16, dtype);
}

// Where a run's tokens stand. Each is int32 with an element for each batch entry.
struct Tokens {
  Value before;  // how many were in the cache
  Value start;   // the first query's position
  Value after;   // how many are there now
};

// One cache after a run, and the rows that the queries attend to.
struct Extended {
  Value present, attended;
  Value start, length;  // in the rows of `attended`
  int64_t rows;         // which bound `length`
};

class GroupQueryAttention {
 public:
  explicit GroupQueryAttention(Node& node)
      : heads_(node.require<int64_t>("num_heads")),
        groups_(node.require<int64_t>("kv_num_heads")),
        window_(node.integer("local_window_size", -1)),
        scale_(node.real("scale", 0)),
        softcap_(node.real("softcap", 0)),
        query_epsilon_(node.real("q_norm_epsilon", node.real("qk_norm_epsilon", 1e-6F))),
        key_epsilon_(node.real("k_norm_epsilon", node.real("qk_norm_epsilon", 1e-6F))),
        causal_(node.flag("causal", true)),
        rotary_(node.flag("do_rotary")),
        interleaved_(node.flag("rotary_interleaved")),
        smooth_(node.integer("smooth_softmax", 0) == 1),
        holds_a_window_(node.flag("sliding_window_cache")) {
    node.needs_value(kTotalLength);
    if (heads_ < 1 || groups_ < 1) node.refuse("it has no heads");
    if (window_ == 0 || window_ > INT32_MAX) node.refuse("its window is ", window_);
    if (rotary_ && !(node.has_input(kCos) && node.has_input(kSin))) node.refuse("it rotates without tables");
    if (node.has_input(kKey) != node.has_input(kValue)) node.refuse("it has only one of key and value");
    if (node.has_input(kPastKey) != node.has_input(kPastValue)) node.refuse("it has only one past");
    if (holds_a_window_ && (window_ < 0 || !causal_ || !node.has_input(kPastKey)))
      node.refuse("its cache holds a window, but it lacks a past or a causal window");
    const int64_t shown = node.integer("qk_output", 0);
    if (shown < 0 || shown > 2 || (shown != 0) != node.has_output(3))
      node.refuse("its qk_output, ", shown, ", does not match its outputs");
    shown_ = static_cast<Shown>(shown);
    if (shown_ != Shown::nothing && holds_a_window_)
      node.refuse("it outputs scores for a cache that holds a window");
    for (size_t i = kQueryLengths + 1; i < node.input_count(); ++i) {
      if (node.has_input(i)) node.refuse("its input ", node.input(i).name, " is not supported");
    }
    const int64_t bits = node.integer("kv_cache_bit_width", 0);
    quantized_keys_ = is_quantized(node, "k_quant_type", kPastKey, kKeyScale, bits);
    quantized_values_ = is_quantized(node, "v_quant_type", kPastValue, kValueScale, bits);
  }

  Outputs operator()(Builder& b, Inputs in) const {
    auto [query, key, value] = grouped_heads(in[kQuery], in[kKey], in[kValue], heads_, groups_);
    const int64_t length = query.dim(1), total = in[kTotalLength].integer();
    const bool adds_keys = key.dim(1) > 0;  // a layer may read another's cache instead
    if (total < length && !in[kQueryLengths])
      fail("total_sequence_length is ", total, ", but there are ", length, " new tokens");
    if (adds_keys && key.dim(1) != length)
      fail("there are ", length, " queries, but ", key.dim(1), " new keys");
    const bool first = total == length && !in[kQueryLengths];
    const Tokens tokens = tokens_of(in, query, adds_keys, first);

    if (in[kQueryNorm]) query = mil::rms_norm(query, in[kQueryNorm], {-1}, query_epsilon_);
    if (in[kKeyNorm] && adds_keys) key = mil::rms_norm(key, in[kKeyNorm], {-1}, key_epsilon_);
    if (rotary_) {
      const Value rows = rotary_rows(b, in, tokens, length, first);
      const auto table = [&](size_t i) {
        expect_rank(in[i], 2, "a rotary table");
        return unsqueeze(mil::gather(in[i], rows, 0), 2);
      };
      query = mil::rotary(query, table(kCos), table(kSin), interleaved_);
      if (adds_keys) key = mil::rotary(key, table(kCos), table(kSin), interleaved_);
    }

    const int64_t depth = query.dim(3);
    const Value key_scale = quantized_keys_ ? scale_table(in[kKeyScale], groups_, depth) : Value();
    const Value value_scale = quantized_values_ ? scale_table(in[kValueScale], groups_, depth) : Value();
    const auto extend = [&](Value past, Value fresh, Value scale) {
      expect_rank(past, 4, "the past");
      fresh = mil::transpose(fresh, {0, 2, 1, 3});
      if (scale) fresh = quantize_rows(fresh, scale, past.dtype());
      if (holds_a_window_) return extend_window(past, fresh, tokens, /*padded=*/bool(in[kQueryLengths]));
      const bool has_past = past && past.count() > 0;
      const int64_t capacity = std::max(total, has_past ? past.dim(2) : 0);
      const Value present = first && !has_past ? fresh
                                               : mil::extend_cache(fresh, has_past ? past : Value(),
                                                                   tokens.before, {}, capacity);
      return Extended{present, present, tokens.start, tokens.after, total};
    };
    const Extended keys = extend(in[kPastKey], key, key_scale),
                   values = extend(in[kPastValue], value, value_scale);

    const Value sink = in[kSink] || !smooth_ ? in[kSink] : full(like(query, 0), {heads_});
    // A prompt's padding is queries too. ONNX Runtime's flash attention, which takes plain fp32, slides their
    // window on until it is empty. Its other kernel stops the window at the last token.
    const bool slides_on = query.dtype() == DType::fp32 && softcap_ == 0 && !sink;
    const double scale = scale_ != 0 ? scale_ : 1 / std::sqrt(static_cast<double>(depth));
    const auto attend = [&](const auto& op, auto... last_parameters) {
      return op(query, keys.attended, values.attended, keys.start, keys.length,
                bias_for(in[kBias], keys, tokens), sink, key_scale, value_scale, keys.rows, scale, softcap_,
                causal_, causal_ && window_ > 0 ? window_ : 0, last_parameters...);
    };
    const auto merged = [&](Value y) { return mil::reshape(y, {y.dim(0), length, y.dim(2) * y.dim(3)}); };
    if (shown_ == Shown::nothing)
      return {merged(attend(mil::cached_attention, slides_on)), keys.present, values.present};
    const Values results = attend(mil::shown_attention, /*slides_on=*/false, shown_ == Shown::weights);
    return {merged(results[0]), keys.present, values.present, without_padding(results[1], in[kQueryLengths])};
  }

 private:
  enum class Shown : uint8_t { nothing, scores, weights };  // in the order of qk_output

  // The queries that pad a chunk have scores of 0.
  static Value without_padding(Value scores, Value query_lengths) {
    if (!query_lengths) return scores;
    const Value queries = unsqueeze(arange(scores.builder(), scores.dim(2)), 1);
    return mil::select(mil::less(queries, positions_from(query_lengths, 1)), scores, like(scores, 0));
  }

  static bool is_quantized(Node& node, const char* attribute, size_t past, size_t scale, int64_t bits) {
    if (node.text(attribute, "NONE") == "NONE") return false;
    if (!node.has_input(past) || !node.has_input(scale))
      node.refuse("its quantised cache lacks a past or a scale");
    if (node.input_type(past) != (bits == 4 ? DType::uint8 : DType::int8))
      node.refuse("its cache is ", node.input_type(past), " with ", bits, " bits");
    return true;
  }

  // An entry that is shorter than the queries is a prompt with padding after it.
  static Tokens tokens_of(Inputs in, Value query, bool adds_keys, bool first) {
    const int64_t batch = query.dim(0);
    const Value after = mil::reshape(in[kLastPositions], {batch}) + 1, zero = like(after, 0);
    const Value start = in[kQueryLengths] ? after - mil::reshape(in[kQueryLengths], {batch})
                        : first           ? full(zero, {batch})
                                          : mil::maximum(after - query.dim(1), zero);
    return {.before = adds_keys ? start : after, .start = start, .after = after};
  }

  // [B or 1, S]
  static Value rotary_rows(Builder& b, Inputs in, const Tokens& tokens, int64_t length, bool first) {
    if (const Value given = in[kPositions]) {
      expect_rank(given, 2, "position_ids");
      if (!first) return slice(given, 1, 0, length);
      return slice(slice(given, 0, 0, 1), 1, 0, 1) + arange(b, length, given.dtype());
    }
    if (first) return unsqueeze(arange(b, length), 0);
    const Value rows = unsqueeze(tokens.start, 1) + arange(b, length);
    // A chunk's padding may lie beyond the tables.
    return in[kQueryLengths] ? mil::minimum(rows, unsqueeze(tokens.after - 1, 1)) : rows;
  }

  // The cache holds the latest rows from row 0 on. When it is full, it drops all that lie outside the window.
  Extended extend_window(Value past, Value fresh, const Tokens& tokens, bool padded) const {
    const int64_t capacity = past.dim(2), stride = capacity - window_ + 1;
    if (stride < 1) fail("a cache of ", capacity, " rows cannot hold a window of ", window_);
    const auto evicted = [&](Value count) {
      const Value excess = mil::maximum(count - capacity, like(count, 0));
      return mil::floor_div(excess + (stride - 1), like(count, stride)) * stride;
    };
    const Value earlier = evicted(tokens.before), later = evicted(tokens.after),
                resident = tokens.after - later;
    if (fresh.dim(2) <= 1 && !padded) {
      const Value present = mil::extend_cache(fresh, past, tokens.before - later, later - earlier, capacity);
      return {present, present, tokens.start - later, resident, capacity};
    }
    // The first of several tokens sees rows that the last one evicts.
    const int64_t rows = capacity + fresh.dim(2);
    const Value all = mil::extend_cache(fresh, past, tokens.before - earlier, {}, rows);
    const Value present = mil::extend_cache(slice(fresh, 2, 0, 0), all, resident, later - earlier, capacity);
    return {present, all, tokens.start - earlier, tokens.after - earlier, rows};
  }

  // The bias counts keys from the start of the text, also where the cache does not.
  Value bias_for(Value bias, const Extended& keys, const Tokens& tokens) const {
    if (!bias) return {};
    expect_rank(bias, 4, "attention_bias");
    if (!holds_a_window_) return slice(bias, 3, 0, keys.rows);
    const Value columns = along_axis(tokens.after - keys.length, 0, 4) + arange(bias.builder(), keys.rows);
    Shape shape = bias.shape();
    shape[0] = columns.dim(0);
    const Value whole = broadcast_to(bias, shape);
    shape[3] = keys.rows;
    const Value inside = mil::minimum(columns, like(columns, bias.dim(3) - 1));
    return mil::gather_along_axis(whole, broadcast_to(inside, shape), 3);
  }

  int64_t heads_, groups_, window_;
  float scale_, softcap_, query_epsilon_, key_epsilon_;
  bool causal_, rotary_, interleaved_, smooth_, holds_a_window_;
  Shown shown_;
  bool quantized_keys_ = false, quantized_values_ = false;
};

const Operators kOperators{
    {"com.microsoft.GroupQueryAttention", [](Node& node) { return GroupQueryAttention(node); }}};

}  // namespace
}  // namespace coreml_ep::onnx
