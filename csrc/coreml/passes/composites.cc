// Replaces each op that MIL lacks by its expansion, and computes ops on empty operands at once.
#include "coreml/guard.h"
#include "mil/ops/convolution.h"
#include "mil/ops/linear.h"
#include "mil/ops/quantized.h"
#include "mil/ops/reduction.h"
#include "mil/ops/tensor.h"

namespace coreml_ep::coreml {
namespace {

bool is_composite(const Op* op) {
  return op->def->expand && !op->is(mil::rms_norm) && !is_float_remainder(op);
}

// The result of an op that has elements although an operand has none.
Value without_empty_operands(const Op& op, Operands in) {
  const Shape& shape = op.output().shape();
  if (op.is(mil::pad)) return mil::full(mil::like(in[0], op.param("constant_val").real), shape);
  if (op.is(mil::matmul)) return mil::full(mil::like(in[0], 0), shape);
  if (is_any(op, mil::conv, mil::conv_transpose, mil::linear)) {  // sums of nothing, and the bias
    if (!in[2]) return mil::full(mil::like(in[0], 0), shape);
    const auto rank = std::ssize(shape);
    return mil::broadcast_to(mil::along_axis(in[2], op.is(mil::linear) ? rank - 1 : 1, rank), shape);
  }
  mil::fail("Core ML has no empty tensors, and an operand of ", op.def->name, " is empty.");
}

// The exact sums of a quantised convolution do not fit fp16. Here the scale goes into the weight, so both
// sides count steps, and the result is rounded as that of any other fp16 convolution is.
Value quantized_conv_in_fp16(const Op& op, Operands in) {
  const Value scale = in[5], one = mil::like(scale, 1);
  const Value weight = mil::constexpr_affine_dequantize(in[1], in[3], scale, /*axis=*/0);
  const Value bias = in[4] ? mil::cast(in[4], DType::fp32) * scale : Value();
  const Value steps =
      mil::conv(mil::dequantize(in[0], one, in[2], /*axis=*/0), weight, bias, op.ints("strides"),
                op.ints("pad"), op.ints("dilations"), op.integer("groups"));
  return mil::quantize(steps, one, in[6], /*axis=*/0, in[6].dtype());
}

Values expand(const Op& op, Operands in, bool fp16, Guard& guard) {
  if (op.is(mil::col2im)) guard.raise_unless_finite(in[0]);  // its filters are mostly zeros
  if (fp16 && op.is(mil::conv_quantized)) return {quantized_conv_in_fp16(op, in)};
  if (is_composite(&op)) return mil::expand_like(op, in);
  if (std::ranges::any_of(in, [](Value x) { return x && x.count() == 0; })) {
    return {without_empty_operands(op, in)};
  }
  return {};
}

}  // namespace

Program expand_composites(const Program& program, mil::Context& context, bool fp16) {
  const auto expand_once = [&](const Program& source) {
    Guard guard{Fault::not_finite};
    return mil::rewrite(source, context,
                        {.op = [&](const Op& op, Operands in) { return expand(op, in, fp16, guard); },
                         .finally = [&](mil::Builder& b) { guard.add_output(b); }});
  };
  Program expanded = expand_once(program);
  while (std::ranges::any_of(expanded.ops, is_composite)) expanded = expand_once(expanded);
  return expanded;
}

Program expand_remainders(const Program& program, mil::Context& context) {
  return mil::rewrite(program, context, {[](const Op& op, Operands in) {
                        return is_float_remainder(&op) ? mil::expand_like(op, in) : Values();
                      }});
}

}  // namespace coreml_ep::coreml
