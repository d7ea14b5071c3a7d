// Matrix products and determinants.
#include <cmath>

#include "mil/ops/linear.h"
#include "mil/ops/reduction.h"
#include "mil/ops/tensor.h"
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
};

}  // namespace
}  // namespace coreml_ep::onnx
