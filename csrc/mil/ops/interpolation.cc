#include "mil/ops/interpolation.h"

#include "mil/error.h"
#include "mil/ops/reduction.h"
#include "mil/ops/tensor.h"

namespace coreml_ep::mil {
namespace {

// With more terms than this, one large gather and a reduction replace a gather for each.
constexpr int64_t kMaxSeparateTerms = 4;

const OpFamily kFamily{&interpolate};

}  // namespace

void detail::interpolate_type(const Op& op, OutputTypes& out) {
  const Value x = op[0], indices = op[1], weights = op[2];
  if (!is_float(x.dtype()) || indices.dtype() != DType::int32 || indices.rank() != 2 || indices.dim(0) == 0 ||
      weights.type() != Type{x.dtype(), indices.shape()}) {
    fail("cannot interpolate ", x.type(), " at ", indices.type(), " with the weights ", weights.type());
  }
  Shape shape = x.shape();
  shape[op.integer("axis")] = indices.dim(1);
  out.add(x.dtype(), shape);
}

Values detail::expand_interpolate(const Op& op) {
  const Value x = op[0], indices = op[1], weights = op[2];
  const int64_t axis = op.integer("axis"), terms = indices.dim(0), points = indices.dim(1);
  const auto weighted = [&](int64_t begin, int64_t end) {
    const auto rows = [&](Value table) {
      return reshape(slice(table, 0, begin, end), {(end - begin) * points});
    };
    return gather(x, rows(indices), axis) * along_axis(rows(weights), axis, x.rank());
  };
  if (terms <= kMaxSeparateTerms) {
    Value sum = weighted(0, 1);
    for (int64_t t = 1; t < terms; ++t) sum = sum + weighted(t, t + 1);
    return {sum};
  }
  const AxisSplit around = split_at(x.shape(), axis);
  Shape shape = x.shape();
  shape[axis] = points;
  const Value all = reshape(weighted(0, terms), {around.outer, terms, points, around.inner});
  return {reshape(reduce_sum(all, {1}, /*keep_dims=*/false), shape)};
}

}  // namespace coreml_ep::mil
