#include "cpu/ops/product.h"

#include <cmath>

#include "mil/ops/linear.h"
#include "mil/ops/quantized.h"
#include "mil/ops/tensor.h"

namespace coreml_ep::cpu {

std::optional<Product> product_of(const Op& op) {
  for (const ProductOp* def : {&fused_matmul, &fused_blockwise, &conv_last, &depthwise_last, &lowp_product}) {
    if (op.is(*def))
      return Product{
          def, op[0], op[1], op[2], op[3], op[4], op[5], op[6], op[7], op[8], op.record<ProductParams>(),
          &op};
  }
  if (!op.is(mil::matmul) && !op.is(mil::linear) && !op.is(mil::matmul_blockwise)) return std::nullopt;
  Product p{.def = &fused_matmul, .x = op[0], .weight = op[1], .op = &op};
  p.params.transpose_x = op.is(mil::matmul) && op.flag("transpose_x");
  p.params.transpose_weight = !op.is(mil::matmul) || op.flag("transpose_y");
  if (!op.is(mil::matmul)) p.bias = op[p.index_of(kBias)];
  if (op.is(mil::matmul_blockwise)) {
    p.def = &fused_blockwise;
    p.weight_scale = op[p.index_of(kWeightScale)];
    p.weight_zero = op[p.index_of(kWeightZero)];
    p.params.round_x = op.flag("round_x");
  }
  return p;
}

int64_t Product::columns() const {
  if (is(conv_last)) return weight.dim(0);
  if (is(lowp_product) && params.window.rank > 0 && weight.rank() == 3) return params.groups * weight.dim(-1);
  return weight.dim(params.transpose_weight ? -2 : -1);
}

int64_t Product::depth() const {
  if (params.window.rank > 0) return x.dim(-1) / params.groups * params.window.taps();
  return x.dim(params.transpose_x ? -2 : -1);
}

size_t Product::index_of(Operand operand) const {
  if (!op->is(mil::matmul_blockwise)) return operand;
  return operand == kWeightScale ? 2 : operand == kWeightZero ? 3 : operand == kBias ? 4 : operand;
}

mil::Arguments Product::arguments() const {
  return def->with(x, weight, bias, scale, residual, weight_scale, weight_zero, x_zero, sum_bias, params);
}

void product_type(const Op& op, mil::OutputTypes& out) {
  const Product p = product_of(op).value();
  out.add(p.x.dtype() == DType::fp32 ? DType::fp32 : DType::int32,
          p.params.window.output_shape(p.x, p.columns()));
}

Value filter_matrices(Value weight, int64_t groups) {
  const int64_t columns = weight.dim(0) / groups, depth = weight.dim(1),
                taps = mil::product(weight.shape().from(2));
  const Value split = mil::reshape(weight, {groups, columns, depth, taps});
  return mil::reshape(mil::transpose(split, {0, 3, 2, 1}), {groups, taps * depth, columns});
}

std::optional<Interval> bounds_of(const Activation& activation) {
  using enum Activation::Kind;
  if (activation.kind == clip) return Interval{activation.alpha, activation.beta};
  if (activation.kind != none && activation.kind != relu) return std::nullopt;
  return Interval{activation.kind == relu ? 0 : -INFINITY, INFINITY};
}

Interval quantized_bounds(const ProductParams& params) {
  const Affine& output = params.output;
  const auto lowest = static_cast<float>((output.is_signed ? -128 : 0) - output.zero_point);
  const auto steps = [&](float bound) { return std::clamp(bound / output.scale, lowest, lowest + 255); };
  const Interval bounds = bounds_of(params.activation).value();
  return {steps(bounds.low), steps(bounds.high)};
}

}  // namespace coreml_ep::cpu
