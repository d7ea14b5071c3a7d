// ONNX Runtime's optimiser applies ordinary activations, sums and Concat to tensors in the NCHWc layout.
// These rules compute them before the channels are padded and blocked. The next convolution then undoes both
// for free.
#include "mil/blocked_channels.h"

#include <cmath>

#include "mil/ops/tensor.h"
#include "mil/rules/match.h"

namespace coreml_ep::mil {
namespace {

// `x`, whose elements lie as `stored` says, as [N, C, H, W]. Null if that would take a transposition.
Value unblocked_for_free(Value x, const Shape& stored) {
  const Op* blocking = blocking_of(x);
  const bool is_free =
      x.constant() || stored[2] * stored[3] == 1 || (blocking && blocking->output().shape() == stored);
  if (!is_free) return {};
  return unblock_channels(reshape(x, {stored[0], stored[1] * stored[4], stored[2], stored[3]}), stored[4]);
}

// To broadcast, the optimiser first reshapes the operands to the five axes that their elements have.
Value unblocked_operand(Value x, Value result, const Shape& stored) {
  if (x.count() == 1) return reshape(x, {});
  if (x.count() == result.count()) return unblocked_for_free(x, stored);
  if (result.shape() != stored) return {};
  const Shape own = with_rank(x, 5).shape();
  return own[1] == stored[1] && own[4] == stored[4] ? unblocked_for_free(x, own) : Value();
}

Value compute_before_blocking(const Op& op) {
  const auto leader = std::ranges::find_if(
      op.inputs, [&](Value x) { return blocking_of(x) && x.count() == op.output().count(); });
  if (leader == op.inputs.end()) return {};
  const Shape stored = blocking_of(*leader)->output().shape();
  Values operands;
  for (const Value x : op.inputs) {
    operands.push_back(unblocked_operand(x, op.output(), stored));
    if (!operands.back()) return {};
  }
  return reshape(block_channels(emit_like(op, operands)[0], stored[4]), op.output().shape());
}

Value join_before_blocking(const Op& op) {
  const auto leader = std::ranges::find_if(op.inputs, blocking_of);
  if (leader == op.inputs.end() || op.output().rank() != 4 || op.integer("axis") != 1) return {};
  const int64_t block = blocking_of(*leader)->output().dim(-1);
  Values parts;
  for (const Value x : op.inputs) {
    if (x.dim(1) % block != 0) return {};
    parts.push_back(unblocked_for_free(x, {x.dim(0), x.dim(1) / block, x.dim(2), x.dim(3), block}));
    if (!parts.back()) return {};
  }
  return block_channels(concat(parts, 1), block);
}

// f(pad(x, a), pad(y, b)) is pad(f(x, y), f(a, b)).
Value compute_before_padding(const Op& op) {
  const auto is_padded = [](Value x) { return without_padding(x).real != x; };
  const auto leader = std::ranges::find_if(op.inputs, is_padded);
  if (leader == op.inputs.end() || op.output().rank() != 4 || op.output().dtype() != DType::fp32) return {};
  const int64_t channels = op.output().dim(1), real = without_padding(*leader).real.dim(1);
  Values operands, fills;
  for (const Value x : op.inputs) {
    const PaddedChannels parts = without_padding(x);
    if (!number(x) && !(is_padded(x) && x.dim(1) == channels && parts.real.dim(1) == real)) return {};
    operands.push_back(parts.real);
    fills.push_back(like(x, number(x).value_or(parts.fill)));
  }
  const double fill = emit_like(op, fills)[0].real();
  return std::isfinite(fill) ? PaddedChannels{emit_like(op, operands)[0], fill}.padded_to(channels) : Value();
}

Value compute_first(const Op& op) {
  const Value result = compute_before_blocking(op);
  return result ? result : compute_before_padding(op);
}

constexpr std::string_view kName = "blocked_channels";

const Rules kRules{{kName, &add, compute_first},        {kName, &mul, compute_first},
                   {kName, &real_div, compute_first},   {kName, &relu, compute_first},
                   {kName, &leaky_relu, compute_first}, {kName, &clip, compute_first},
                   {kName, &sigmoid, compute_first},    {kName, &sigmoid_hard, compute_first},
                   {kName, &tanh, compute_first},       {kName, &erf, compute_first},
                   {kName, &gelu, compute_first},       {kName, &silu, compute_first},
                   {kName, &hard_swish, compute_first}, {kName, &concat, join_before_blocking}};

}  // namespace
}  // namespace coreml_ep::mil
