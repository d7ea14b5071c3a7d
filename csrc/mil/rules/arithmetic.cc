// Rules that drop or cheapen elementwise work.
#include "mil/ops/linear.h"
#include "mil/ops/tensor.h"
#include "mil/rules/match.h"
#include "mil/weight_values.h"

namespace coreml_ep::mil {
namespace {

Value small_power(const Op& op) {
  const Value x = op[0];
  const auto exponent = number(op[1]);
  if (!exponent || x.shape() != op.output().shape()) return {};
  if (*exponent == 1) return x;
  if (*exponent == 2) return x * x;
  return *exponent == 3 ? x * x * x : Value();
}

Value times_one(const Op& op) {
  const Peeled scaled = peel_factor(op.output());
  return scaled.rest != op.output() && scaled.number == 1 ? scaled.rest : Value();
}

// The operand of a tile that only broadcasts, or else `v`.
Value before_broadcast(Value v) {
  const Op* op = v.from(tile);
  if (!op) return v;
  const std::span<const int64_t> reps = op->param("reps").ints;
  for (size_t axis = 0; axis < reps.size(); ++axis) {
    if (reps[axis] != 1 && (*op)[0].shape()[axis] != 1) return v;
  }
  return (*op)[0];
}

// Exporters expand a mask to its full size and then compute on it. The other order is less work, and the
// reader of the result can often broadcast by itself.
Value broadcast_last(const Op& op) {
  Values small;
  for (const Value input : op.inputs) small.push_back(before_broadcast(input));
  if (std::ranges::equal(small, op.inputs)) return {};
  return broadcast_to(emit_like(op, small)[0], op.output().shape());
}

// (product + b) * s as product * s + b * s, which is the order in which an epilogue applies both.
Value scale_before_bias(const Op& op) {
  return either_order(op, [](Value biased, Value scale) {
    const Op* sum = scale.constant() && biased.dtype() == DType::fp32 ? biased.from(add) : nullptr;
    if (!sum || scale.count() == 1 || scale.count() != scale.dim(-1)) return Value();
    return either_order(*sum, [&](Value product, Value bias) {
      const bool fits = product.from(matmul) && bias.constant() && bias.count() == scale.count();
      if (!fits || bias.dim(-1) != scale.count()) return Value();
      // The other order rounds a sum that was exact, and can subtract one infinity from another.
      if (is_integral((*product.producer())[1]) || !is_finite(bias * scale)) return Value();
      return product * scale + bias * scale;
    });
  });
}

constexpr std::string_view kLate = "late_broadcast";

const Rules registered{{"channel_scales", &mul, scale_before_bias},
                       {"powers", &pow, small_power},
                       {"unit_factors", &mul, times_one},
                       {"unit_factors", &real_div, times_one},
                       {kLate, &add, broadcast_last},
                       {kLate, &sub, broadcast_last},
                       {kLate, &mul, broadcast_last},
                       {kLate, &real_div, broadcast_last},
                       {kLate, &cast, broadcast_last},
                       {kLate, &select, broadcast_last},
                       {kLate, &equal, broadcast_last},
                       {kLate, &not_equal, broadcast_last},
                       {kLate, &logical_not, broadcast_last},
                       {kLate, &logical_and, broadcast_last},
                       {kLate, &logical_or, broadcast_last}};

}  // namespace
}  // namespace coreml_ep::mil
