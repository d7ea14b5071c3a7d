// Matrix products, distances, determinants and inverses.
#include <cmath>

#include "mil/ops/inverse.h"
#include "mil/ops/linear.h"
#include "mil/ops/reduction.h"
#include "mil/ops/tensor.h"
#include "mil/ops/wide.h"
#include "onnx/choice.h"
#include "onnx/vocabulary.h"

namespace coreml_ep::onnx {
namespace {

Value scaled(Value x, float factor) { return factor == 1 ? x : x * factor; }

Emitter gemm(Node& node) {
  const float alpha = node.real("alpha", 1), beta = node.real("beta", 1);
  const bool transpose_a = node.flag("transA"), transpose_b = node.flag("transB");
  node.ignore("broadcast");  // before opset 7 it allowed what later opsets always allow
  if (!mil::is_float(node.input_type(0)) && (alpha != std::trunc(alpha) || beta != std::trunc(beta))) {
    node.refuse("it scales integers by a fraction");
  }
  return [=](Builder&, Inputs in) {
    const Value a = in[0].rank() == 1 ? mil::unsqueeze(in[0], 0) : in[0];  // ONNX Runtime takes it as a row
    if (a.rank() != 2 || in[1].rank() != 2) {
      fail("A and B must be matrices, but their shapes are ", in[0].shape(), " and ", in[1].shape());
    }
    const Value product = scaled(mil::matmul(a, in[1], transpose_a, transpose_b), alpha);
    if (!in[2] || beta == 0) return product;
    const Value sum = product + scaled(in[2], beta);
    if (sum.shape() != product.shape())
      fail("cannot broadcast C from ", in[2].shape(), " to ", product.shape());
    return sum;
  };
}

// The distance from each row of A to each row of B, by |a - b|² = |a|² - 2 a·b + |b|².
Emitter distances(Node& node) {
  const bool root = choice<bool>(node, "metric", {"sqeuclidean", "euclidean"});
  return [=](Builder&, Inputs in) {
    const Value a = in[0], b = in[1];
    if (a.rank() != 2 || b.rank() != 2 || a.dim(1) != b.dim(1))
      fail("A and B must be matrices of one width, but their shapes are ", a.shape(), " and ", b.shape());
    const Value products = mil::matmul(a * -2.0, b, /*transpose_x=*/false, /*transpose_y=*/true);
    // Rounding can leave a tiny distance below zero.
    const Value squares = mil::abs(products + mil::reduce_sum(a * a, {1}, /*keep_dims=*/true) +
                                   mil::reduce_sum(b * b, {1}, /*keep_dims=*/false));
    return root ? mil::sqrt(squares) : squares;
  };
}

Value inverse(Value x) {
  const auto& invert = x.dtype() == DType::fp64 ? mil::fp64_inverse : mil::matrix_inverse;
  return mil::cast(invert(mil::at_least_fp32(x)), x.dtype());
}

// Gaussian elimination with partial pivoting, unrolled: each step removes one row and one column.
Value determinant(Value x) {
  if (x.rank() < 2 || x.dim(-1) != x.dim(-2))
    fail("the matrices must be square, but the shape is ", x.shape());
  Builder& b = x.builder();
  const Shape batch = x.shape().first(x.rank() - 2);
  Value rest = mil::reshape(mil::cast(x, DType::fp32), {mil::product(batch), x.dim(-1), x.dim(-1)});
  Value result = mil::full(mil::like(rest, 1), {rest.dim(0), 1, 1});
  for (int64_t size = x.dim(-1); size > 0; --size) {
    const Value chosen = mil::reduce_argmax(mil::abs(mil::slice(rest, 2, 0, 1)), 1, /*keep_dims=*/true);
    const Value pivot_row = mil::gather_along_axis(rest, mil::tile(chosen, {1, 1, size}), 1);
    const Value pivot = mil::slice(pivot_row, 2, 0, 1);
    result = result * mil::select(mil::equal(chosen, mil::like(chosen, 0)), pivot, -pivot);

    // The first row takes the place of the pivot's.
    const Value is_chosen = mil::equal(mil::along_axis(mil::arange(b, size), 1, 3), chosen);
    const Value others = mil::slice(mil::select(is_chosen, mil::slice(rest, 1, 0, 1), rest), 1, 1, size);
    const Value divisor = mil::select(mil::equal(pivot, mil::like(pivot, 0)), mil::like(pivot, 1), pivot);
    const Value factors = mil::slice(others, 2, 0, 1) / divisor;
    rest = mil::slice(others, 2, 1, size) - factors * mil::slice(pivot_row, 2, 1, size);
  }
  return mil::cast(mil::reshape(result, batch), x.dtype());
}

const Operators kOperators{
    {"Det", unary(determinant)},
    {"Gemm", gemm},
    {"MatMul", binary(mil::dot)},
    {"com.microsoft.CDist", distances},
    {"com.microsoft.Inverse", unary(inverse)},
};

}  // namespace
}  // namespace coreml_ep::onnx
