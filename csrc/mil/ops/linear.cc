#include "mil/ops/linear.h"

#include <cmath>

#include "mil/builder.h"
#include "mil/ops/reduction.h"
#include "mil/ops/tensor.h"

namespace coreml_ep::mil {
namespace {

const OpFamily family{&matmul, &linear, &attention, &guarded_attention};

// The query heads that share a head of y count as more rows, so that keys and values are not repeated.
Value grouped_product(Value x, Value y, bool transpose_y) {
  const Value rows = reshape(x, {x.dim(0), y.dim(1), x.dim(1) / y.dim(1) * x.dim(2), x.dim(3)});
  const Value product = matmul(rows, y, /*transpose_x=*/false, transpose_y);
  return reshape(product, {x.dim(0), x.dim(1), x.dim(2), product.dim(3)});
}

}  // namespace

namespace detail {

void matmul_type(const Op& op, OutputTypes& out) {
  const Value x = op[0], y = op[1];
  const bool transpose_x = op.flag("transpose_x"), transpose_y = op.flag("transpose_y");
  if (x.rank() < 2 || y.rank() < 2 || x.dim(transpose_x ? -2 : -1) != y.dim(transpose_y ? -1 : -2)) {
    fail("cannot multiply matrices of shapes ", x.shape(), transpose_x ? " (transposed)" : "", " and ",
         y.shape(), transpose_y ? " (transposed)" : "");
  }
  Shape shape = broadcast(x.shape().first(x.rank() - 2), y.shape().first(y.rank() - 2));
  shape.push_back(x.dim(transpose_x ? -1 : -2));
  shape.push_back(y.dim(transpose_y ? -2 : -1));
  out.add(x.dtype(), shape);
}

void linear_type(const Op& op, OutputTypes& out) {
  const Value x = op[0], weight = op[1], bias = op[2];
  if (x.rank() < 1 || weight.rank() != 2 || x.dim(-1) != weight.dim(1) ||
      (bias && bias.shape() != Shape{weight.dim(0)})) {
    fail("a weight of shape ", weight.shape(), " or its bias does not fit ", x.shape());
  }
  Shape shape = x.shape();
  shape.back() = weight.dim(0);
  out.add(x.dtype(), shape);
}

void attention_type(const Op& op, OutputTypes& out) {
  const Shape &q = op[0].shape(), &k = op[1].shape(), &v = op[2].shape();
  if (q.size() != 4 || k.size() != 4 || v.size() != 4 || k.first(3) != v.first(3) || q[0] != k[0] ||
      q[3] != k[3] || k[1] == 0 || q[1] % k[1] != 0) {
    fail("the query ", q, ", key ", k, " and value ", v, " do not fit together");
  }
  const Shape scores{q[0], q[1], q[2], k[2]};
  for (const Value mask : {op[3], op[4]}) {
    if (mask && (mask.rank() != 4 || broadcast(mask.shape(), scores) != scores)) {
      fail("a mask of shape ", mask.shape(), " does not fit scores of shape ", scores);
    }
  }
  if (op.flag("causal") && op.integer("causal_offset") < 0) fail("a causal offset cannot be negative");
  out.add(op[0].dtype(), {q[0], q[1], q[2], v[3]});
}

Values expand_attention(const Op& op) {
  const auto offset = op.flag("causal") ? std::optional(op.integer("causal_offset")) : std::nullopt;
  Value weights =
      softmax(mask_scores(attention_scores(op[0], op[1], op.real("scale")), op[3], op[4], offset), -1);
  if (op.is(guarded_attention)) weights = select(not_equal(weights, weights), like(weights, 0), weights);
  return {weigh_values(weights, op[2])};
}

}  // namespace detail

// Scaling comes first, because the unscaled product can overflow fp16.
Value attention_scores(Value query, Value key, double scale) {
  const bool fits_fp16 = std::abs(scale) >= 0x1p-14 && std::abs(scale) <= 65504;
  if (scale != 1) query = fits_fp16 ? query * scale : cast(cast(query, DType::fp32) * scale, query.dtype());
  return grouped_product(query, key, /*transpose_y=*/true);
}

Value mask_scores(Value scores, Value mask, Value keep, std::optional<int64_t> causal_offset) {
  if (keep && keep.scalar() != 1) scores = select(not_equal(keep, like(keep, 0)), scores, like(scores, 0));
  if (mask) scores = scores + mask;
  if (!causal_offset) return scores;
  Builder& b = scores.builder();
  const Value last = unsqueeze(arange(b, scores.dim(2)), 1) + static_cast<double>(*causal_offset);
  const Value later = greater(arange(b, scores.dim(3)), last), hidden = like(scores, -INFINITY);
  return keep ? select(later, hidden, scores) : scores + select(later, hidden, like(scores, 0));
}

Value weigh_values(Value weights, Value value) {
  return grouped_product(weights, value, /*transpose_y=*/false);
}

Value dot(Value x, Value y) {
  if (y.rank() == 1) return squeeze(dot(x, unsqueeze(y, 1)), -1);
  if (x.rank() == 1) return squeeze(dot(unsqueeze(x, 0), y), -2);
  return matmul(x, y, /*transpose_x=*/false, /*transpose_y=*/false);
}

}  // namespace coreml_ep::mil
