// Matrix products and determinants.
#include <cmath>

#include "builders/forms.h"
#include "mil/ops/linear.h"

namespace coreml_ep::builders {
namespace {

Value scaled(Value x, float factor) { return factor == 1 ? x : x * factor; }

Emitter gemm(Node& node) {
  const float alpha = node.real("alpha", 1), beta = node.real("beta", 1);
  const bool transpose_a = node.flag("transA"), transpose_b = node.flag("transB");
  node.ignore("broadcast");  // before opset 7 it allowed what is now always allowed
  if (!mil::is_float(node.input_type(0)) && (alpha != std::trunc(alpha) || beta != std::trunc(beta))) {
    node.refuse("it scales integers by a fraction");
  }
  return [=](Builder&, Inputs in) {
    if (in[0].rank() != 2 || in[1].rank() != 2) {
      fail("A and B must be matrices, but their shapes are ", in[0].shape(), " and ", in[1].shape());
    }
    const Value product = scaled(mil::matmul(in[0], in[1], transpose_a, transpose_b), alpha);
    if (!in[2] || beta == 0) return product;
    const Value sum = product + scaled(in[2], beta);
    if (sum.shape() != product.shape())
      fail("cannot broadcast C from ", in[2].shape(), " to ", product.shape());
    return sum;
  };
}

const Operators kOperators{
    {"Gemm", gemm},
    {"MatMul", binary(mil::dot)},
};

}  // namespace
}  // namespace coreml_ep::builders
