// The expansion is the chunkwise form of the delta rule. Within a chunk, the updates are the solution of one
// triangular system, and the outputs are causal attention over them. Only the state passes between chunks.
#include "mil/ops/linear_attention.h"

#include <cmath>

#include "mil/builder.h"
#include "mil/ops/linear.h"
#include "mil/ops/reduction.h"
#include "mil/ops/tensor.h"

namespace coreml_ep::mil {
namespace {

using enum LinearAttention::Operand;

const OpFamily kFamily{&linear_attention};

// Tokens in a chunk. A decay for each row of the state takes K numbers for each pair of them.
constexpr int64_t kChunk = 64, kChunkWithRowDecay = 16;

// Tensors here are [B, H, R, tokens, size]. R counts the query heads of a state, and is 1 for the rest.
constexpr int64_t kTokenAxis = 3;

struct Chunk {
  Value query, key, value, decay, beta;
};

struct Results {
  Value state, y, updates;
};

Value swap_last_axes(Value x) { return move_axis(x, -1, -2); }

// A bool [size, size] that holds test(row, column).
template <class Test>
Value pattern(Builder& b, int64_t size, const Test& test) {
  std::vector<uint8_t> flags(size * size);
  for (int64_t i = 0; i < size * size; ++i) flags[i] = test(i / size, i % size);
  return b.constant({DType::boolean, {size, size}}, flags.data());
}

Value or_zero(Value keep, Value x) { return select(keep, x, like(x, 0)); }

Value is_finite(Value x) { return less(abs(x), like(x, HUGE_VAL)); }

// The lower triangle of `weights` times `rows`. In a plain product, a NaN would reach earlier tokens through
// their weights of 0. Here an element that is not finite gives NaN from its own row on.
Value causal_product(Value weights, Value rows) {
  const Value is_causal = pattern(rows.builder(), rows.dim(-2), std::greater_equal());
  const Value finite = is_finite(rows), zero = like(rows, 0);
  const Value faults = dot(cast(is_causal, rows.dtype()), select(finite, zero, like(rows, 1)));
  return select(greater(faults, zero), like(rows, NAN),
                dot(or_zero(is_causal, weights), or_zero(finite, rows)));
}

// The inverse of I + L, where L is the part of x below its diagonal. Each round doubles the size of the
// diagonal blocks that are inverted. A power series in L would be as short, but its terms can be huge.
Value invert_unit_triangle(Value x) {
  Builder& b = x.builder();
  const int64_t size = x.dim(-1);
  Value inverse = cast(pattern(b, size, std::equal_to()), x.dtype());
  for (int64_t block = 1; block < size; block *= 2) {
    const auto joins_two_blocks = [=](int64_t row, int64_t column) {
      return row / block % 2 == 1 && column / block == row / block - 1;
    };
    const Value corners = or_zero(pattern(b, size, joins_two_blocks), x);
    inverse = inverse - (block == 1 ? corners : dot(dot(inverse, corners), inverse));
  }
  return inverse;
}

// At [..., t, s, :], how much of what token s wrote is left at token t. Each span is summed by itself,
// since a difference of running sums loses digits, and is NaN after a decay of -inf.
Value decay_between_tokens(Value decay) {
  const Value is_later = unsqueeze(pattern(decay.builder(), decay.dim(-2), std::greater()), 2);
  const Value terms = or_zero(is_later, unsqueeze(decay, -2));
  return exp(cumsum(terms, -3, /*exclusive=*/false, /*reverse=*/false));
}

Results advance_one_token(Value state, const Chunk& x) {
  if (x.decay) state = state * swap_last_axes(exp(x.decay));
  const Value update = x.beta ? x.beta * (x.value - dot(x.key, state)) : x.value;
  state = state + swap_last_axes(x.key) * update;
  return {state, dot(x.query, state), update};
}

Results advance(Value state, const Chunk& x) {
  const int64_t length = x.key.dim(kTokenAxis);
  if (length == 1) return advance_one_token(state, x);
  const Value between = x.decay ? decay_between_tokens(x.decay) : Value();
  const Value since_start =
      x.decay ? exp(cumsum(x.decay, kTokenAxis, /*exclusive=*/false, /*reverse=*/false)) : Value();
  // What a query or a key reads from the first state, and its weights for the updates of this chunk.
  const auto from_state = [&](Value reader) { return dot(x.decay ? reader * since_start : reader, state); };
  const auto weights = [&](Value reader) {
    if (x.decay && x.decay.dim(-1) > 1)
      return reduce_sum(unsqueeze(reader, -2) * (unsqueeze(x.key, -3) * between), {-1}, /*keep_dims=*/false);
    const Value products = matmul(reader, x.key, /*transpose_x=*/false, /*transpose_y=*/true);
    return x.decay ? products * squeeze(between, -1) : products;
  };

  Value updates = x.value;
  if (x.beta) {
    // A token with a NaN among its overlaps has one in its error too, and that marks the later tokens.
    const Value overlaps = x.beta * weights(x.key), errors = x.beta * (x.value - from_state(x.key));
    updates = causal_product(invert_unit_triangle(or_zero(is_finite(overlaps), overlaps)), errors);
  }
  const Value y = from_state(x.query) + causal_product(weights(x.query), updates);
  const auto at_end = [&](Value v) { return slice(v, kTokenAxis, length - 1, length); };
  const Value kept = x.decay ? state * swap_last_axes(at_end(since_start)) : state;
  const Value keys = x.decay ? x.key * squeeze(at_end(between), kTokenAxis) : x.key;
  return {kept + matmul(keys, updates, /*transpose_x=*/true, /*transpose_y=*/false), y, updates};
}

// x [B, T, heads, size] in this file's layout.
Value by_state(Value x, int64_t states) {
  if (!x) return x;
  const int64_t batch = x.dim(0), length = x.dim(1), heads = x.dim(2), size = x.dim(3);
  Value grouped = unsqueeze(transpose(x, {0, 2, 1, 3}), 2);
  if (heads < states) grouped = tile(grouped, {1, 1, states / heads, 1, 1});
  return reshape(grouped, {batch, states, std::max<int64_t>(heads / states, 1), length, size});
}

Value by_token(Value x) {
  return transpose(reshape(x, {x.dim(0), x.dim(1) * x.dim(2), x.dim(3), x.dim(4)}), {0, 2, 1, 3});
}

// Whether each token belongs to each of the packed sequences, as [N, 1, 1, tokens, 1].
Value membership(Value offsets, int64_t tokens) {
  const int64_t count = offsets.count() - 1;
  const Value places = unsqueeze(arange(offsets.builder(), tokens), 1);
  const auto bounds = [&](int64_t first) {
    return along_axis(slice(offsets, 0, first, first + count), 0, 5);
  };
  return logical_and(greater_equal(places, bounds(0)), less(places, bounds(1)));
}

bool operands_agree(const Op& op) {
  const Value state = op[kState], query = op[kQuery], key = op[kKey], decay = op[kDecay],
              offsets = op[kOffsets];
  if (state.rank() != 4 || query.rank() != 4 || key.rank() != 4) return false;
  const int64_t batch = query.dim(0), length = query.dim(1), heads = state.dim(1), size = state.dim(2);
  const auto is = [&](Value x, int64_t count, int64_t width) {
    return x.type() == Type{state.dtype(), {batch, length, count, width}};
  };
  const auto divides = [](int64_t part, int64_t whole) { return part > 0 && whole > 0 && whole % part == 0; };
  const bool has_states = offsets ? batch == 1 && offsets.type() == Type{DType::int32, {state.dim(0) + 1}}
                                  : batch == state.dim(0);
  return has_states && is_float(state.dtype()) && state.count() > 0 && length > 0 &&
         is(query, query.dim(2), size) && (divides(query.dim(2), heads) || divides(heads, query.dim(2))) &&
         is(key, key.dim(2), size) && divides(key.dim(2), heads) && is(op[kValue], heads, state.dim(3)) &&
         (!decay || is(decay, heads, 1) || is(decay, heads, size)) &&
         (!op[kBeta] || op[kBeta].type() == Type{state.dtype(), {batch, length, heads}});
}

}  // namespace

void detail::linear_attention_type(const Op& op, OutputTypes& out) {
  if (!operands_agree(op)) {
    std::string given;
    for (size_t i = 0; i < op.inputs.size(); ++i) {
      if (op[i]) given += text(i > 0 ? ", " : "", op.def->operands[i], " ", op[i].type());
    }
    fail("these do not make a linear attention: ", given);
  }
  const Value value = op[kValue];
  out.add(value.dtype(), op[kState].shape());
  out.add(value.dtype(),
          {value.dim(0), value.dim(1), std::max(op[kQuery].dim(2), value.dim(2)), value.dim(3)});
  if (op.flag("shows_updates")) out.add(value.dtype(), value.shape());
}

// Packed sequences become a batch in which each sees zeros for the others' tokens. Zeros leave a state alone.
Values detail::expand_linear_attention(const Op& op) {
  const int64_t heads = op[kState].dim(1), tokens = op[kQuery].dim(1);
  const Chunk all{by_state(op[kQuery] * op.real("scale"), heads), by_state(op[kKey], heads),
                  by_state(op[kValue], heads), by_state(op[kDecay], heads),
                  op[kBeta] ? by_state(unsqueeze(op[kBeta], 3), heads) : Value()};
  const Value members = op[kOffsets] ? membership(op[kOffsets], tokens) : Value();
  const int64_t step = all.decay && all.decay.dim(-1) > 1 ? kChunkWithRowDecay : kChunk;

  Value state = unsqueeze(op[kState], 2);
  Values outputs, updates;
  for (int64_t begin = 0; begin < tokens; begin += step) {
    const auto part = [&](Value x) { return slice(x, kTokenAxis, begin, std::min(begin + step, tokens)); };
    const auto own = [&](Value x) { return members ? or_zero(part(members), x) : x; };
    const auto operand = [&](Value x) { return x ? own(part(x)) : x; };
    const auto result = [&](Value x) { return members ? reduce_sum(own(x), {0}, /*keep_dims=*/true) : x; };
    const Results next = advance(state, {part(all.query), operand(all.key), operand(all.value),
                                         operand(all.decay), operand(all.beta)});
    state = next.state;
    outputs.push_back(result(next.y));
    updates.push_back(result(next.updates));
  }
  Values results{squeeze(state, 2), by_token(concat(outputs, kTokenAxis))};
  if (op.flag("shows_updates")) results.push_back(by_token(concat(updates, kTokenAxis)));
  return results;
}

}  // namespace coreml_ep::mil
