// Helpers for looking back from a value at the ops that made it.
#pragma once

#include "mil/ops/elementwise.h"
#include "mil/rules/registry.h"

namespace coreml_ep::mil {

// The value of a float constant with one element.
inline std::optional<double> number(Value v) {
  return v.constant() && is_float(v.dtype()) ? v.scalar() : std::nullopt;
}

// A value with one constant taken off it: `rest` times, or plus, `number`.
struct Peeled {
  Value rest;
  double number;
};

// A commutative op of a number and a value of the result's shape.
inline std::optional<Peeled> peel(Value v, const OpDef& def) {
  const Op* op = v.from(def);
  for (size_t i = 0; op && i < 2; ++i) {
    const auto other = number((*op)[1 - i]);
    if (other && (*op)[i].shape() == v.shape()) return Peeled{(*op)[i], *other};
  }
  return std::nullopt;
}

// Takes off one multiplication or division by a number, or else the factor 1.
inline Peeled peel_factor(Value v) {
  const Op* quotient = v.from(real_div);
  const auto divisor = quotient ? number((*quotient)[1]) : std::nullopt;
  if (divisor && *divisor != 0 && (*quotient)[0].shape() == v.shape()) return {(*quotient)[0], 1 / *divisor};
  return peel(v, mul).value_or(Peeled{v, 1});
}

// The first result of match(a, b) for the two operands of `op`, in either order.
template <class Match>
auto either_order(const Op& op, const Match& match) {
  auto result = match(op[0], op[1]);
  return result ? result : match(op[1], op[0]);
}

}  // namespace coreml_ep::mil
