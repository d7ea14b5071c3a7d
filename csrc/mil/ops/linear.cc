#include "mil/ops/linear.h"

#include <cmath>

#include "mil/builder.h"
#include "mil/ops/reduction.h"
#include "mil/ops/tensor.h"

namespace coreml_ep::mil {
namespace {

const OpFamily family{&matmul, &linear, &attention, &guarded_attention};

}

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
  const Value query = op[0], key = op[1], value = op[2], mask = op[3], keep = op[4];
  const int64_t batch = query.dim(0), heads = query.dim(1), rows = query.dim(2), groups = key.dim(1),
                keys = key.dim(2);
  // The query heads that share a key head count as more rows, so that keys and values are not repeated.
  const auto by_group = [&](Value x) { return reshape(x, {batch, groups, heads / groups * rows, x.dim(3)}); };
  // Scaling comes first, because the unscaled product can overflow fp16.
  const Value scaled = op.real("scale") == 1 ? query : query * op.real("scale");
  Value scores = reshape(matmul(by_group(scaled), key, false, true), {batch, heads, rows, keys});
  if (keep && keep.scalar() != 1) scores = select(not_equal(keep, like(keep, 0)), scores, like(scores, 0));
  if (mask) scores = scores + mask;
  if (op.flag("causal")) {
    Builder& b = query.builder();
    const Value last = reshape(arange(b, rows), {rows, 1}) + static_cast<double>(op.integer("causal_offset"));
    const Value later = greater(arange(b, keys), last), hidden = like(scores, -INFINITY);
    scores = keep ? select(later, hidden, scores) : scores + select(later, hidden, like(scores, 0));
  }
  Value weights = softmax(scores, -1);
  if (op.is(guarded_attention)) weights = select(not_equal(weights, weights), like(weights, 0), weights);
  return {reshape(matmul(by_group(weights), value, false, false), {batch, heads, rows, value.dim(3)})};
}

}  // namespace detail

Value dot(Value x, Value y) {
  if (y.rank() == 1) return squeeze(dot(x, unsqueeze(y, 1)), -1);
  if (x.rank() == 1) return squeeze(dot(unsqueeze(x, 0), y), -2);
  return matmul(x, y, false, false);
}

}  // namespace coreml_ep::mil
