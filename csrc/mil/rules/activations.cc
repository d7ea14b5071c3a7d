// Recognises GELU, SiLU and hard swish. Each is x times a gate of a polynomial in x, however the exporter
// ordered the factors and terms.
#include <cmath>
#include <numbers>

#include "mil/rules/match.h"

namespace coreml_ep::mil {
namespace {

using Cubic = std::array<double, 4>;  // lowest power first

std::optional<Cubic> multiply(const Cubic& a, const Cubic& b) {
  Cubic result{};
  for (size_t i = 0; i < 4; ++i) {
    for (size_t j = 0; j < 4; ++j) {
      if (a[i] * b[j] == 0) continue;
      if (i + j > 3) return std::nullopt;
      result[i + j] += a[i] * b[j];
    }
  }
  return result;
}

std::optional<Cubic> cubic_in(Value x, Value v, int depth = 6) {
  if (v == x) return Cubic{0, 1};
  if (const auto constant = number(v)) return Cubic{*constant};
  const Op* op = v.producer();
  if (depth == 0 || !op || !(op->is(add) || op->is(mul) || op->is(real_div))) return std::nullopt;
  auto a = cubic_in(x, (*op)[0], depth - 1);
  if (!a) return a;
  if (op->is(real_div)) {
    const auto divisor = number((*op)[1]);
    return divisor ? multiply(*a, {1 / *divisor}) : std::nullopt;
  }
  const auto b = cubic_in(x, (*op)[1], depth - 1);
  if (!b || op->is(mul)) return b ? multiply(*a, *b) : b;
  for (size_t i = 0; i < 4; ++i) (*a)[i] += (*b)[i];
  return a;
}

// The activation that equals factor * x * gate, or null.
Value gated(Value x, Value gate, double factor) {
  const double tolerance = x.dtype() == DType::fp16 ? 1e-3 : 2e-6;  // how exporters round their constants
  const auto near = [&](double a, double b) { return std::abs(a - b) <= tolerance * std::abs(b); };
  const auto is = [&](Value v, const OpDef& function, double wanted_factor, const Cubic& argument) {
    const Op* op = v.from(function);
    if (!op || !near(factor, wanted_factor)) return false;
    const auto found = cubic_in(x, (*op)[0]);
    return found && std::ranges::equal(*found, argument, near);
  };
  if (x.shape() != gate.shape()) return {};
  if (const auto sum = peel(gate, add); sum && sum->number == 1) {
    constexpr double kSlope = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
    if (is(sum->rest, erf, 0.5, {0, 1 / std::numbers::sqrt2})) return gelu(x, kGeluExact);
    if (is(sum->rest, tanh, 0.5, {0, kSlope, 0, kSlope * 0.044715})) return gelu(x, kGeluTanh);
  }
  const auto has = [&](double alpha, double beta) {
    return near(gate.producer()->real("alpha"), alpha) && near(gate.producer()->real("beta"), beta);
  };
  if (is(gate, sigmoid, 1, {0, 1})) return silu(x);
  if (is(gate, sigmoid_hard, 1, {0, 1}) && has(1.0 / 6, 0.5)) return hard_swish(x);
  return is(gate, clip, 1.0 / 6, {3, 1}) && has(0, 6) ? hard_swish(x) : Value();
}

Value activation(const Op& op) {
  const Peeled whole = peel_factor(op.output());
  const Op* product = whole.rest.from(mul);
  if (!product || !is_float(op[0].dtype())) return {};
  return either_order(*product, [&](Value a, Value b) {
    const Peeled x = peel_factor(a), gate = peel_factor(b);
    if (const Value found = gated(a, gate.rest, whole.number * gate.number)) return found;
    return x.rest == a ? Value() : gated(x.rest, gate.rest, whole.number * gate.number * x.number);
  });
}

const Rules registered{{"activations", &mul, activation}, {"activations", &real_div, activation}};

}  // namespace
}  // namespace coreml_ep::mil
