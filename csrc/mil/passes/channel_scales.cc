// A constant scale or shift for each channel, as a batch norm leaves, joins the convolution before it.
#include <cmath>

#include "mil/ops/convolution.h"
#include "mil/ops/elementwise.h"
#include "mil/passes/passes.h"
#include "mil/weight_values.h"

namespace coreml_ep::mil {
namespace {

Value scaled_filters(const Op& convolution, Value scale) {
  const Value weight = convolution[1];
  if (convolution.is(conv)) return weight * along_axis(scale, 0, weight.rank());
  const int64_t groups = convolution.integer("groups"), outputs = weight.dim(1);
  const Value grouped =
      reshape(weight, {groups, weight.dim(0) / groups, outputs, product(weight.shape().from(2))});
  return reshape(grouped * reshape(scale, {groups, 1, outputs, 1}), weight.shape());
}

// What replaces `op`, if its operand `side` is a convolution that can absorb it.
std::optional<Arguments> absorbed(const Op& op, size_t side) {
  const Op* source = op[side].from(conv) ? op[side].producer() : op[side].from(conv_transpose);
  if (!source || op[side].only_user() != &op || op[side].dtype() != DType::fp32) return std::nullopt;
  const Value weight = (*source)[1], bias = (*source)[2], term = per_index(op[1 - side], op[side], 1);
  if (!term || !weight.constant() || weight.count() == 0 || (bias && !bias.constant())) return std::nullopt;
  if (is_integral(weight)) return std::nullopt;
  Arguments arguments{source->def, std::span<const Value>(source->inputs),
                      std::span<const Param>(source->params)};
  if (op.is(add)) {
    arguments.inputs[2] = bias ? bias + term : term;
    return arguments;
  }
  if (!std::ranges::all_of(term.reals(), [](double factor) { return std::isfinite(factor); }))
    return std::nullopt;
  arguments.inputs[1] = scaled_filters(*source, term);
  if (bias) arguments.inputs[2] = bias * term;
  return arguments;
}

}  // namespace

void fold_channel_scales(Program& program) {
  bool changed = false;
  for (size_t i = 0; i < program.ops.size(); ++i) {
    Op& op = *program.ops[i];
    for (size_t side = 0; side < 2 && (op.is(mul) || op.is(add)); ++side) {
      const auto arguments = absorbed(op, side);
      if (!arguments) continue;
      op.node = op[side].producer()->node;
      program.replace(op, *arguments);
      changed = true;
    }
  }
  if (changed) program.prune();
}

}  // namespace coreml_ep::mil
