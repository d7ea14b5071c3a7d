#include "mil/ops/kv_cache.h"

#include <cmath>

#include "mil/builder.h"
#include "mil/ops/linear.h"
#include "mil/ops/reduction.h"
#include "mil/ops/shown_attention.h"
#include "mil/ops/tensor.h"

namespace coreml_ep::mil {
namespace {

using enum CachedAttention::Operand;

const OpFamily kFamily{&extend_cache, &cached_attention, &shown_attention};

void check_counts(Value counts, int64_t batch) {
  if (counts && counts.type() != Type{DType::int32, {batch}})
    fail("the lengths ", counts.type(), " do not fit a batch of ", batch);
}

void check_format(Value cache, Value scale) {
  const bool quantized = cache.dtype() == DType::int8 || cache.dtype() == DType::uint8;
  if (quantized ? scale && scale.type() == Type{DType::fp32, {cache.dim(1), cache_depth(cache)}}
                : !scale && is_float(cache.dtype()))
    return;
  fail("the cache ", cache.type(), " does not fit its scale");
}

Value as_numbers(Value cache, Value scale, DType dtype) {
  if (!scale) return cast(cache, dtype);
  Value numbers = cast(cache, DType::fp32);
  if (cache.dtype() == DType::uint8) {
    const Value high = floor(numbers / 16), low = numbers - high * 16;
    Shape shape = cache.shape();
    shape[3] *= 2;
    numbers = reshape(concat({unsqueeze(low, 4), unsqueeze(high, 4)}, 4), shape) - 8;
  }
  return cast(numbers * unsqueeze(scale, 1), dtype);
}

// Decoding needs no gather, which the Neural Engine runs badly.
Value with_one_more_row(Value past, Value fresh, Value counts, int64_t length) {
  const int64_t old = std::min(past.dim(2), length);
  const Value zero = like(fresh, 0), kept = along_axis(counts, 0, 4);
  const Value room = full(zero, {fresh.dim(0), fresh.dim(1), length - old, fresh.dim(3)});
  const Value row = unsqueeze(arange(fresh.builder(), length), 1);
  const Value placed = select(equal(row, kept), fresh, concat({slice(past, 2, 0, old), room}, 2));
  return select(less_equal(row, kept), placed, zero);
}

// For each query [B, 1, S or 1, 1], the keys that it sees: from `first`, which is null for 0, up to `end`.
struct Sight {
  Value first, end;
};

Sight sight_of(const Op& op, Value lengths) {
  const Value positions =
      along_axis(op[kStarts], 0, 4) + unsqueeze(arange(lengths.builder(), op[kQuery].dim(1)), 1);
  Sight sight{.end = op.flag("causal") ? minimum(positions + 1, lengths) : lengths};
  if (const int64_t window = op.integer("window"); window > 0) {
    const Value own = op.flag("slides_on") ? positions : minimum(positions, lengths - 1);
    sight.first = maximum(own - static_cast<double>(window - 1), like(own, 0));
  }
  return sight;
}

// The stages of cached_attention. All but the output broadcast to [B, H, S, rows].
struct WrittenOut {
  Value visible, blind, scores, weights, output;
};

WrittenOut write_out(const Op& op) {
  const Value query = transpose(op[kQuery], {0, 2, 1, 3}), zero = like(query, 0);
  const int64_t rows = op.integer("rows");
  const auto in_use = [&](int cache, int scale) {
    return as_numbers(slice(op[cache], 2, 0, rows), op[scale], query.dtype());
  };
  const Value row = arange(query.builder(), rows);
  const Value lengths = along_axis(minimum(op[kLengths], like(row, rows)), 0, 4);

  // A query that sees no key is shown one, so that no NaN arises on the way to its zeros.
  const auto [first, end] = sight_of(op, lengths);
  Value blind = less_equal(end, first ? first : like(end, 0));
  const Value last = maximum(end - 1, like(end, 0));
  Value visible = less_equal(row, last);
  if (first) visible = logical_and(visible, greater_equal(row, minimum(first, last)));

  Value scores = attention_scores(query, in_use(kKeys, kKeyScale), op.real("scale"));
  if (const double softcap = op.real("softcap"); softcap > 0) scores = tanh(scores / softcap) * softcap;
  if (op[kBias]) scores = scores + op[kBias];
  Value masked = select(visible, scores, like(scores, -INFINITY));
  if (op[kBias]) {  // which may hide every key, with -inf
    const Value counts = cast(not_equal(masked, like(masked, -INFINITY)), masked.dtype());
    const Value is_hidden = equal(reduce_max(counts, {3}, /*keep_dims=*/true), zero);
    blind = logical_or(blind, is_hidden);
    masked = select(is_hidden, zero, masked);
  }
  if (op[kSink]) {
    const Shape column{query.dim(0), query.dim(1), query.dim(2), 1};
    masked = concat({masked, broadcast_to(along_axis(op[kSink], 1, 4), column)}, 3);
  }
  // A weight of 0 does not hide a NaN in a row that holds no token.
  const Value values = select(less(unsqueeze(row, 1), lengths), in_use(kValues, kValueScale), zero);
  const Value weights = slice(softmax(masked, 3), 3, 0, rows);
  const Value y = select(blind, zero, weigh_values(weights, values));
  return {visible, blind, scores, weights, transpose(y, {0, 2, 1, 3})};
}

}  // namespace

void detail::extend_cache_type(const Op& op, OutputTypes& out) {
  const Value fresh = op[0], past = op[1];
  const int64_t length = op.integer("length");
  if (fresh.rank() != 4 || fresh.dim(2) > length) {
    fail("a cache of ", length, " rows cannot take ", fresh.shape());
  }
  check_counts(op[2], fresh.dim(0));
  check_counts(op[3], fresh.dim(0));
  Type type = fresh.type();
  if (past) {
    if (past.rank() == 4) type.shape[2] = past.dim(2);
    if (past.type() != type) fail("the cache ", past.type(), " cannot take ", fresh.type());
  }
  type.shape[2] = length;
  out.add(type.dtype, type.shape);
}

void detail::cached_attention_type(const Op& op, OutputTypes& out) {
  const Shape &q = op[kQuery].shape(), &k = op[kKeys].shape(), &v = op[kValues].shape();
  const int64_t rows = op.integer("rows");
  if (q.size() != 4 || k.size() != 4 || v.size() != 4 || k.first(3) != v.first(3) || q[0] != k[0] ||
      q[3] != cache_depth(op[kKeys]) || k[1] == 0 || q[2] % k[1] != 0 || rows < 1 || rows > k[2]) {
    fail("the query ", q, " and ", rows, " rows of the keys ", k, " and values ", v, " do not fit together");
  }
  check_counts(op[kStarts], q[0]);
  check_counts(op[kLengths], q[0]);
  check_format(op[kKeys], op[kKeyScale]);
  check_format(op[kValues], op[kValueScale]);
  const DType dtype = op[kQuery].dtype();
  if (!is_float(dtype)) fail("a query cannot be ", dtype);
  const Shape scores{q[0], q[2], q[1], rows};
  if (const Value bias = op[kBias];
      bias && (bias.dtype() != dtype || bias.rank() != 4 || broadcast(bias.shape(), scores) != scores)) {
    fail("the bias ", bias.type(), " does not fit scores of shape ", scores);
  }
  if (op[kSink] && op[kSink].type() != Type{dtype, {q[2]}})
    fail("the sinks ", op[kSink].type(), " do not fit ", q[2], " heads");
  out.add(dtype, {q[0], q[1], q[2], cache_depth(op[kValues])});
}

void detail::shown_attention_type(const Op& op, OutputTypes& out) {
  cached_attention_type(op, out);
  const Value query = op[kQuery];
  out.add(query.dtype(), {query.dim(0), query.dim(2), query.dim(1), op.integer("rows")});
}

// Each row of the result is gathered from the past rows, the fresh ones and one of zeros.
Values detail::expand_extend_cache(const Op& op) {
  const Value fresh = op[0], past = op[1];
  Builder& b = fresh.builder();
  const int64_t batch = fresh.dim(0), heads = fresh.dim(1), added = fresh.dim(2), width = fresh.dim(3);
  if (added == 1 && past && !op[3]) return {with_one_more_row(past, fresh, op[2], op.integer("length"))};
  const int64_t old = past ? past.dim(2) : 0, rows = old + added + 1;
  Values parts{fresh, full(like(fresh, 0), {batch, heads, 1, width})};
  if (past) parts.insert(0, past);
  const Value source = reshape(concat(parts, 2), {batch * heads * rows, width});

  const Value row = arange(b, op.integer("length")), kept = reshape(op[2], {batch, 1, 1});
  const Value earlier = op[3] ? row + reshape(op[3], {batch, 1, 1}) : row;
  const Value later = minimum(row - kept, like(row, added)) + old;
  const Value starts = reshape(arange(b, batch * heads) * rows, {batch, heads, 1});
  return {gather(source, starts + select(less(row, kept), earlier, later), 0)};
}

Values detail::expand_cached_attention(const Op& op) { return {write_out(op).output}; }

Values detail::expand_shown_attention(const Op& op) {
  const WrittenOut all = write_out(op);
  const Value shown = op.flag("after_softmax") ? all.weights : all.scores;
  return {all.output, select(logical_and(all.visible, logical_not(all.blind)), shown, like(shown, 0))};
}

}  // namespace coreml_ep::mil
