// Recognises attention: a product of queries and keys, scaled and masked in any order, then a softmax and a
// product with values. Heads may be an axis of their own or merged with the batch.
#include <cmath>

#include "mil/ops/linear.h"
#include "mil/ops/reduction.h"
#include "mil/ops/tensor.h"
#include "mil/rules/match.h"

namespace coreml_ep::mil {
namespace {

// A fill this low hides any ordinary score when it is added, so the kernel need discard only extreme ones.
constexpr double kHidingFill = -1e30;
constexpr double kLeastLateFactor = 1e-3;  // a smaller factor after such a fill would stop it hiding
constexpr int kMaxSteps = 6;               // between the product and the softmax

Shape leading(Value v) { return v.shape().first(v.rank() - 2); }

Shape with_matrix(Shape leading, Value v) {
  leading.append(v.shape().from(v.rank() - 2));
  return leading;
}

// The operand of a reshape that keeps the last two axes, or else `v`.
Value same_matrices(Value v) {
  const Op* op = v.from(reshape);
  return op && (*op)[0].rank() >= 2 && (*op)[0].shape() == with_matrix(leading((*op)[0]), v) ? (*op)[0] : v;
}

Value swap_last(Value v) { return move_axis(same_matrices(v), -1, -2); }

// `v` without a factor that was applied to it, perhaps before it was split into heads.
Value unscaled(Value v, double& scale, int depth = 3) {
  const Op* op = v.producer();
  if (op && depth > 0 && (op->is(reshape) || op->is(transpose))) {
    const Value source = unscaled((*op)[0], scale, depth - 1);
    return source == (*op)[0] ? v : emit_like(*op, Values{source})[0];
  }
  const Peeled peeled = peel_factor(v);
  if (peeled.number == 0 || !std::isfinite(peeled.number)) return v;
  scale *= peeled.number;
  return peeled.rest;
}

// The ops that lead from a product to `v`, the product first; or none.
SmallVector<const Op*, 8> steps_to(Value v, int depth = kMaxSteps) {
  const Op* op = v.producer();
  if (!op || depth < 0) return {};
  if (op->is(matmul)) return {op};
  Values sources;
  if (op->is(add)) sources = {(*op)[0], (*op)[1]};
  if (op->is(reshape) && same_matrices(v) != v) sources = {(*op)[0]};
  if (const Peeled scaled = peel_factor(v); scaled.rest != v && scaled.number > 0) sources = {scaled.rest};
  for (size_t i = 1; op->is(select) && i <= 2; ++i) {
    if (number((*op)[3 - i]).value_or(0) <= kHidingFill) sources = {(*op)[i]};
  }
  for (const Value source : sources) {
    if (!op->is(reshape) && source.shape() != v.shape()) continue;
    auto steps = steps_to(source, depth - 1);
    if (steps.empty()) continue;
    steps.push_back(op);
    return steps;
  }
  return {};
}

// select(keep, scale * product, 0) + mask. Both broadcast to the scores when these have the leading axes
// `heads`.
struct Scores {
  Shape heads;
  double scale = 1;
  Value mask = {}, keep = {};
};

std::optional<Scores> scores_after(std::span<const Op* const> steps) {
  Scores scores{leading(steps[0]->output())};
  for (size_t i = 1; i < steps.size(); ++i) {
    const Op& op = *steps[i];
    const Value before = steps[i - 1]->output();
    if (op.is(reshape)) continue;
    if (op.is(mul) || op.is(real_div)) {
      const double factor = peel_factor(op.output()).number;
      scores.scale *= factor;
      if (scores.keep && factor < kLeastLateFactor) return std::nullopt;
      if (scores.mask) scores.mask = scores.mask * factor;
      continue;
    }
    if (scores.mask && leading(before) != scores.heads) return std::nullopt;
    scores.heads = leading(before);
    if (op.is(add)) {
      const Value term = op[op[0] == before];
      scores.mask = scores.mask ? scores.mask + term : term;
    } else {
      const auto choose = [&](Value kept, Value fill) {
        return op[1] == before ? select(op[0], kept, fill) : select(op[0], fill, kept);
      };
      scores.mask = choose(scores.mask ? scores.mask : like(before, 0), op[op[1] == before ? 2 : 1]);
      scores.keep = choose(scores.keep ? scores.keep : like(before, 1), like(before, 0));
    }
  }
  return scores;
}

// The heads of keys or values [B, H, T, D] from before they were repeated for the queries that share them.
Value distinct_heads(Value v) {
  const Op* merged = v.from(reshape);
  const Op* repeated = merged ? (*merged)[0].from(tile) : nullptr;
  if (!repeated || repeated->output().rank() != 5) return v;
  const Shape& source = (*repeated)[0].shape();
  const Shape shape{v.dim(0), source[1], v.dim(2), v.dim(3)};
  const bool adjacent = source == Shape{shape[0], shape[1], 1, shape[2], shape[3]} &&
                        repeated->ints("reps") == Ints{1, 1, v.dim(1) / source[1], 1, 1};
  return adjacent ? reshape((*repeated)[0], shape) : v;
}

// The operand of select(isnan(x), 0, x), which PyTorch puts after the softmax.
Value guarded(Value v) {
  const Op* choice = v.from(select);
  const Op* test = choice ? (*choice)[0].from(not_equal) : nullptr;
  const Value x = test ? (*choice)[2] : Value();
  return x && (*test)[0] == x && (*test)[1] == x && number((*choice)[1]) == 0 ? x : Value();
}

bool is_plain_batch(const Op& product) {
  return !product.flag("transpose_x") && leading(product[0]) == leading(product[1]);
}

Value recognise(const Op& op) {
  const Value weights = same_matrices(op[0]), unguarded = guarded(weights);
  const Op* normalise = (unguarded ? unguarded : weights).from(softmax);
  if (!normalise || normalise->integer("axis") != weights.rank() - 1 || op.flag("transpose_y")) return {};
  const auto steps = steps_to((*normalise)[0]);
  if (steps.empty() || !is_plain_batch(op) || !is_plain_batch(*steps[0])) return {};
  const Op& product = *steps[0];
  if (product[0].count() == 0 || product[1].constant()) return {};  // a classifier, or a learnt memory
  auto scores = scores_after(steps);
  if (!scores || scores->heads.size() > 2) return {};
  while (scores->heads.size() < 2) scores->heads.insert(0, 1);
  const auto by_head = [&](Value v) { return reshape(v, with_matrix(scores->heads, v)); };

  const Value query = unscaled(product[0], scores->scale), right = unscaled(product[1], scores->scale);
  Value key = by_head(product.flag("transpose_y") ? right : swap_last(right));
  Value value = by_head(op[1]);
  if (distinct_heads(key).dim(1) == distinct_heads(value).dim(1)) {
    key = distinct_heads(key);
    value = distinct_heads(value);
  }
  const Value mask = scores->mask ? with_rank(scores->mask, 4) : Value();
  const Value keep = scores->keep ? with_rank(scores->keep, 4) : Value();
  const AttentionDef& def = unguarded ? guarded_attention : attention;
  return reshape(
      def(by_head(query), key, value, mask, keep, scores->scale, /*causal=*/false, /*causal_offset=*/0),
      op.output().shape());
}

// The right operand is packed on every run, and packing can transpose it at no cost.
Value transposed_operand(const Op& op) {
  const Op* moved = op[1].from(transpose);
  if (!moved || op.flag("transpose_y")) return {};
  const std::span<const int64_t> perm = moved->param("perm").ints;
  if (perm[perm.size() - 2] != op[1].rank() - 1) return {};
  return matmul(op[0], move_axis(op[1], -1, -2), op.flag("transpose_x"), /*transpose_y=*/true);
}

const Rules registered{{"attention", &matmul, recognise},
                       {"transposed_operands", &matmul, transposed_operand}};

}  // namespace
}  // namespace coreml_ep::mil
