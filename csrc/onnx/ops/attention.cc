// ONNX's Attention and RotaryEmbedding, and the vocabulary of attention.h.
#include "onnx/ops/attention.h"

#include <cmath>

#include "mil/ops/bounds.h"
#include "mil/ops/kv_cache.h"
#include "mil/ops/linear.h"
#include "mil/ops/reduction.h"
#include "mil/ops/rotary.h"
#include "mil/ops/tensor.h"
#include "onnx/vocabulary.h"

namespace coreml_ep::onnx {

void expect_rank(Value x, int64_t rank, const char* name) {
  if (x && x.rank() != rank) fail(name, " must have rank ", rank, ", but is ", x.shape());
}

Value with_heads(Value x, int64_t heads) {
  if (x.rank() != 3 || heads < 1 || x.dim(2) % heads != 0) {
    fail("cannot split ", x.shape(), " into ", heads, " heads");
  }
  return mil::reshape(x, {x.dim(0), x.dim(1), heads, x.dim(2) / heads});
}

Value split_heads(Value x, int64_t heads) { return mil::transpose(with_heads(x, heads), {0, 2, 1, 3}); }

Value merge_heads(Value x) {
  return mil::reshape(mil::transpose(x, {0, 2, 1, 3}), {x.dim(0), x.dim(2), x.dim(1) * x.dim(3)});
}

std::array<Value, 3> grouped_heads(Value query, Value key, Value value, int64_t heads, int64_t groups) {
  if (key) return {with_heads(query, heads), with_heads(key, groups), with_heads(value, groups)};
  const Value all = with_heads(query, heads + 2 * groups);
  return {slice(all, 2, 0, heads), slice(all, 2, heads, heads + groups),
          slice(all, 2, heads + groups, all.dim(2))};
}

Value after_past(Value past, Value x) { return past ? mil::concat({past, x}, 2) : x; }

Value write_rows(Value cache, Value rows, Value starts, int64_t axis, bool circular) {
  Builder& b = cache.builder();
  const int64_t batch = cache.dim(0), length = rows.dim(axis), capacity = cache.dim(axis);
  if (axis == 0 || length > capacity || mil::slice(cache, axis, 0, length).shape() != rows.shape()) {
    fail("cannot write ", rows.shape(), " into ", cache.shape(), " along axis ", axis);
  }
  if (rows.count() == 0) return cache;
  Value positions =
      mil::reshape(mil::cast(starts, DType::int64), {batch, 1, 1}) + arange(b, length, DType::int64);
  positions = circular ? mil::floor_mod(positions, b.integer(capacity))
                       : mil::check_bounds(positions, capacity - 1, "write position");
  const int64_t lanes = mil::product(cache.shape().first(axis));
  const Value lane_starts = arange(b, lanes, DType::int64) * b.integer(capacity);
  const Value targets = mil::reshape(lane_starts, {batch, lanes / batch, 1}) + positions;
  const Value written = mil::scatter(flatten_at(cache, axis + 1), mil::reshape(targets, {targets.count()}),
                                     flatten_at(rows, axis + 1), 0, "update");
  return mil::reshape(written, cache.shape());
}

Value positions_from(Value starts, int64_t count) {
  return mil::reshape(starts, {starts.count(), 1, 1, 1}) +
         mil::reshape(arange(starts.builder(), count), {count, 1});
}

Attention::Attention(Value query, Value key, Value value, double scale)
    : query(query), key(key), value(value), scale(scale) {
  if (query.rank() != 4 || key.rank() != 4 || value.rank() != 4 || key.dim(1) < 1 ||
      query.dim(0) != key.dim(0) || query.dim(1) % key.dim(1) != 0 || query.dim(3) != key.dim(3) ||
      key.shape().first(3) != value.shape().first(3)) {
    fail("the query ", query.shape(), ", key ", key.shape(), " and value ", value.shape(), " do not fit");
  }
  if (scale == 0) this->scale = 1 / std::sqrt(static_cast<double>(query.dim(3)));
}

void Attention::add_bias(Value term) {
  if (!term) return;
  const Shape scores{query.dim(0), query.dim(1), query.dim(2), key.dim(2)};
  if (mil::broadcast(scores, term.shape()) != scores) {
    fail("the mask ", term.shape(), " does not fit scores of shape ", scores);
  }
  term = with_rank(mil::cast(term, query.dtype()), 4);
  bias = bias ? bias + term : term;
}

void Attention::allow(Value condition, double otherwise) {
  add_bias(mil::select(condition, like(query, 0), like(query, otherwise)));
}

Value Attention::key_positions() const { return arange(key.builder(), key.dim(2)); }

void Attention::allow_window(Value positions, int64_t before, int64_t after) {
  const int64_t reach = query.dim(2) + key.dim(2);  // no key is further away, and it keeps int32 in range
  Value inside;
  if (before >= 0) inside = mil::greater_equal(key_positions(), positions - std::min(before, reach));
  if (after >= 0) {
    const Value early = mil::less_equal(key_positions(), positions + std::min(after, reach));
    inside = inside ? mil::logical_and(inside, early) : early;
  }
  if (inside) allow(inside);
}

bool Attention::is_causal() const { return causal_offset && *causal_offset + 1 < key.dim(2); }

Attention::Stages Attention::written_out() const {
  Stages stages;
  stages.scaled = mil::attention_scores(query, key, scale);
  stages.capped = softcap > 0 ? mil::tanh(stages.scaled / softcap) * softcap : stages.scaled;
  stages.masked =
      mil::mask_scores(stages.capped, bias, /*keep=*/{}, is_causal() ? causal_offset : std::nullopt);
  stages.weights = mil::softmax(stages.masked, 3);
  stages.output = mil::weigh_values(stages.weights, value);
  return stages;
}

Value Attention::output() const {
  if (softcap > 0 || key.count() == 0) return written_out().output;
  return mil::attention(query, key, value, bias, /*keep=*/{}, scale, is_causal(),
                        is_causal() ? *causal_offset : 0);
}

Value Attention::over_cache(Value keys, Value values, Value starts, Value lengths, bool causal,
                            int64_t window) const {
  const Value y =
      mil::cached_attention(mil::transpose(query, {0, 2, 1, 3}), keys, values, starts, lengths, bias,
                            /*sink=*/{}, /*key_scale=*/{}, /*value_scale=*/{}, key.dim(2), scale, softcap,
                            causal, window, /*slides_on=*/true);
  return mil::transpose(y, {0, 2, 1, 3});
}

namespace {

// A mask may stop short of the last keys, which are then hidden.
void apply_mask(Attention& attention, Value mask) {
  if (mask.rank() == 0) fail("attn_mask must not be a scalar");
  if (mask.dtype() == DType::boolean) {
    mask = mil::select(mask, like(attention.query, 0), like(attention.query, kMasked));
  }
  Ints pad(2 * mask.rank());
  pad.back() = std::max<int64_t>(attention.key.dim(2) - mask.dim(-1), 0);
  attention.add_bias(mil::pad(mil::cast(mask, attention.query.dtype()), pad, "constant", kMasked));
}

// Gives a query that may see no key a finite bias, and returns which queries those are, or null for none.
Value free_blind_queries(Attention& attention) {
  if (!attention.bias || attention.bias.count() == 0) return {};
  Attention all = attention;
  if (all.causal_offset) {
    const Value start = all.query.builder().integer(*all.causal_offset, DType::int32);
    all.allow_window(positions_from(start, all.query.dim(2)), /*before=*/-1, /*after=*/0);
  }
  const Value blind = mil::equal(mil::reduce_max(all.bias, {3}, /*keep_dims=*/true), like(all.bias, kMasked));
  if (blind.constant() && !blind.ints().contains(1)) return {};
  attention.bias = mil::select(blind, like(all.bias, 0), all.bias);
  return blind;
}

Emitter attention(Node& node) {
  const bool causal = node.flag("is_causal");
  const int64_t query_heads = node.integer("q_num_heads", 0), key_heads = node.integer("kv_num_heads", 0);
  const int64_t before = node.integer("left_window_size", -1), after = node.integer("right_window_size", -1);
  const int64_t shown = node.integer("qk_matmul_output_mode", 0);
  const float scale = node.real("scale", 0), softcap = node.real("softcap", 0);
  const bool shows_scores = node.has_output(3);
  node.ignore("softmax_precision");  // the CPU uses fp32, and Core ML treats a type as a minimum
  if (shown < 0 || shown > 3) node.refuse("its qk_matmul_output_mode is ", shown);
  if (node.has_input(4) != node.has_input(5)) node.refuse("it has only one of past_key and past_value");
  if (node.has_input(4) && node.has_input(6)) node.refuse("it has both a past and nonpad_kv_seqlen");

  return [=](Builder& b, Inputs in) -> Outputs {
    const bool flat = in[0].rank() == 3;
    const auto heads = [&](Value x, int64_t count) { return flat ? split_heads(x, count) : x; };
    const auto merged = [&](Value y) { return flat ? merge_heads(y) : y; };
    const Value keys = after_past(in[4], heads(in[1], key_heads));
    const Value values = after_past(in[5], heads(in[2], key_heads));
    Attention attention(heads(in[0], query_heads), keys, mil::cast(values, in[0].dtype()), scale);
    attention.softcap = softcap;
    if (in[3]) apply_mask(attention, in[3]);

    const int64_t length = attention.query.dim(2), past = in[4] ? in[4].dim(2) : 0;
    const Value valid = in[6] ? mil::reshape(mil::cast(in[6], DType::int32), {keys.dim(0)}) : Value();
    const bool reads_cache = valid && !shows_scores && keys.count() > 0;
    if (reads_cache && !in[3] && (causal || (before < 0 && after < 0))) {
      const int64_t window = before < 0 ? 0 : std::min<int64_t>(before, INT32_MAX - 1) + 1;
      return {merged(attention.over_cache(keys, values, valid - length, valid, causal, window)), keys,
              values};
    }
    if (valid) {
      attention.allow(mil::less(attention.key_positions(), positions_from(valid, 1)));
      attention.allow_window(positions_from(valid - length, length), before, causal ? 0 : after);
    } else {
      attention.allow_window(positions_from(b.integer(past, DType::int32), length), before, after);
      if (causal) attention.causal_offset = past;
    }

    Attention guarded = attention;
    const Value blind = free_blind_queries(guarded);
    const auto or_zero = [&](Value x) { return blind ? mil::select(blind, like(x, 0), x) : x; };
    if (reads_cache) {
      const Value y = guarded.over_cache(keys, values, valid, valid, /*causal=*/false, /*window=*/0);
      return {merged(or_zero(y)), keys, values};
    }
    if (!shows_scores) return {merged(or_zero(guarded.output())), keys, values};
    const Attention::Stages given = attention.written_out(), used = guarded.written_out();
    const std::array scores{given.scaled, given.capped, given.masked, or_zero(used.weights)};
    return {merged(or_zero(used.output)), keys, values, scores[shown]};
  };
}

// x is [B, S, heads * size] or [B, heads, S, size], and the tables are [B or 1, S, pairs].
Value rotate_heads(Value x, Value cos, Value sin, int64_t heads, int64_t rotated, bool interleaved) {
  const bool flat = x.rank() == 3;
  if (!flat) expect_rank(x, 4, "the input");
  const Value split = flat ? with_heads(x, heads) : x;
  const int64_t size = rotated > 0 ? rotated : split.dim(3), pairs = size / 2;
  if (size % 2 != 0) fail("it rotates pairs, so it cannot rotate ", size, " elements of a head");
  const auto table = [&](Value rows) {
    expect_rank(rows, 3, "a table at the tokens' positions");
    if (rows.dim(2) < pairs) fail("a table of ", rows.dim(2), " columns cannot rotate ", pairs, " pairs");
    return unsqueeze(slice(rows, 2, 0, pairs), flat ? 2 : 1);
  };
  return mil::reshape(mil::rotary(split, table(cos), table(sin), interleaved), x.shape());
}

Emitter rotary_embedding(Node& node) {
  const int64_t heads = node.integer("num_heads", 0), rotated = node.integer("rotary_embedding_dim", 0);
  const bool interleaved = node.flag("interleaved");
  return [=](Builder&, Inputs in) {
    const auto rows = [&](Value table) { return in[3] ? mil::gather(table, in[3], 0) : table; };
    return rotate_heads(in[0], rows(in[1]), rows(in[2]), heads, rotated, interleaved);
  };
}

// Here one position stands for the first of a run, and the tables may imply the number of heads.
Emitter contrib_rotary_embedding(Node& node) {
  const int64_t heads = node.integer("num_heads", 0), rotated = node.integer("rotary_embedding_dim", 0);
  const bool interleaved = node.flag("interleaved");
  node.ignore("is_packed_batching");  // it only allows more tokens than the tables have rows
  node.ignore("scale");               // as ONNX Runtime does
  return [=](Builder& b, Inputs in) {
    const Value x = in[0], cos = in[2], sin = in[3];
    expect_rank(cos, 2, "cos_cache");
    Value positions = in[1];
    if (positions.rank() < 2) {
      positions = mil::reshape(positions, {1, 1}) + arange(b, x.dim(-2), positions.dtype());
    }
    const int64_t count = heads > 0 ? heads : x.dim(-1) / std::max<int64_t>(2 * cos.dim(1), 1);
    return rotate_heads(x, mil::gather(cos, positions, 0), mil::gather(sin, positions, 0), count, rotated,
                        interleaved);
  };
}

const Operators kOperators{
    {"Attention", attention},
    {"RotaryEmbedding", rotary_embedding},
    {"com.microsoft.RotaryEmbedding", contrib_rotary_embedding},
};

}  // namespace
}  // namespace coreml_ep::onnx
