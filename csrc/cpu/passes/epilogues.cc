// Joins a scale, a bias, a residual and an activation to the product or convolution that they follow.
// Each such op is replaced by the product with a longer epilogue, and the shorter one is left unused.
#include "cpu/ops/channels_last.h"
#include "cpu/passes/passes.h"
#include "cpu/steps/elementwise/activation.h"
#include "mil/ops/elementwise.h"
#include "mil/ops/linear.h"
#include "mil/ops/quantized.h"
#include "mil/ops/tensor.h"
#include "mil/weight_values.h"

namespace coreml_ep::cpu {
namespace {

// An op whose epilogue can still grow.
struct Open {
  mil::Arguments arguments;
  int64_t channels;
  int node;
};

std::optional<Open> open_producer(Value x) {
  while (x.uses() == 1 && x.from(mil::reshape)) x = (*x.producer())[0];
  if (x.uses() != 1 || !x.producer() || x.dtype() != DType::fp32) return std::nullopt;
  const Op& op = *x.producer();
  if (op.is(mil::matmul)) {
    return Open{
        fused_matmul.with(op[0], op[1], {}, {}, {}, 0, 0, 0, op.flag("transpose_x"), op.flag("transpose_y")),
        x.dim(-1), op.node};
  }
  if (op.is(mil::linear)) {
    return Open{fused_matmul.with(op[0], op[1], op[2], {}, {}, 0, 0, 0, false, true), x.dim(-1), op.node};
  }
  if (op.is(mil::matmul_blockwise)) {
    return Open{fused_blockwise.with(op[0], op[1], op[4], {}, {}, op[2], op[3], 0, 0, 0, op.flag("round_x")),
                x.dim(-1), op.node};
  }
  if (!op.is(fused_matmul) && !op.is(fused_blockwise) && !op.is(conv_last) && !op.is(depthwise_last))
    return std::nullopt;
  if (op.params[0].integer != static_cast<int64_t>(Activation::Kind::none)) return std::nullopt;
  const int64_t axis = op.is(conv_last) || op.is(fused_blockwise)      ? 0
                       : op.is(fused_matmul) && op.flag("transpose_y") ? -2
                                                                       : -1;
  return Open{{op.def, std::span<const Value>(op.inputs), std::span<const mil::Param>(op.params)},
              op[kWeight].dim(axis),
              op.node};
}

// Puts `other` into the epilogue, if there is a place for it.
bool join(const Op& op, Value other, Open& open) {
  auto& operands = open.arguments.inputs;
  // Kernels may start from the bias, scale partial sums, and round a scale and a bias once. An exact sum
  // would show it.
  if (mil::is_integral(operands[kWeight])) return false;
  const bool by_channel =
      other.count() == open.channels && (other.rank() == 0 || other.dim(-1) == open.channels);
  if (op.is(mil::mul)) {
    if (operands[kScale] || operands[kBias] || operands[kResidual] || !(by_channel || other.scalar()))
      return false;
    // Partial sums of both signs, each times infinity, would add up to NaN.
    if (other.constant() && !mil::is_finite(other)) return false;
    operands[kScale] = other;
    return true;
  }
  const Operand place = by_channel && !operands[kBias] ? kBias : kResidual;
  if (operands[place] || (place == kResidual && other.count() != op.output().count())) return false;
  operands[place] = other;
  return true;
}

std::optional<Open> with_epilogue(const Op& op) {
  if (op.is(mil::add) || op.is(mil::mul)) {
    // The later operand goes first, since the other one is there already.
    const size_t later = op[1].id() > op[0].id() ? 1 : 0;
    for (const size_t i : {later, 1 - later}) {
      auto open = op[i].count() == op.output().count() ? open_producer(op[i]) : std::nullopt;
      if (open && join(op, op[1 - i], *open)) return open;
    }
    return std::nullopt;
  }
  const auto activation = activation_of(op);
  auto open = activation ? open_producer(op[0]) : std::nullopt;
  if (open) {
    open->arguments.params[0].integer = static_cast<int64_t>(activation->kind);
    open->arguments.params[1].real = activation->alpha;
    open->arguments.params[2].real = activation->beta;
  }
  return open;
}

}  // namespace

void join_epilogues(mil::Program& program, mil::Context&, const Settings&) {
  bool changed = false;
  for (Op* op : program.ops) {
    const auto fused = with_epilogue(*op);
    if (!fused) continue;
    program.replace(*op, fused->arguments);
    op->node = fused->node;
    changed = true;
  }
  if (changed) program.prune();
}

}  // namespace coreml_ep::cpu
