// Raises the guard when an fp16 overflow would end in a finite value.
//
// Arithmetic passes an infinity on, as infinity or NaN, and one that reaches an output is seen there. So a
// value is tested only where an op could hide one, and only if its range does not rule an overflow out.
// Masks are infinite by design: what joins a mask is tested before it does.
#include <cmath>

#include "coreml/guard.h"
#include "coreml/range.h"
#include "mil/ops/convolution.h"
#include "mil/ops/linear.h"
#include "mil/ops/recurrent.h"
#include "mil/ops/reduction.h"
#include "mil/ops/tensor.h"

namespace coreml_ep::coreml {
namespace {

// What rounds to a finite fp16 value.
constexpr Range kFitsHalf{-kLargestHalf - 15, kLargestHalf + 15};
// Added to a value beyond fp16, a term up to this size is no more than a rounding error.
constexpr double kSmallTerm = 32;

// What an infinity or NaN in a value may mean.
enum class Overflow : uint8_t {
  none,       // the model gives it too
  saturated,  // it stands for a huge number of its sign
  any,        // it stands for any number, as after inf * 0.001 or inf - inf
};

bool is_float(Value x) { return x && mil::is_float(x.dtype()); }

// Each element of its result is an element of an operand.
bool copies(const Op& op) {
  if (is_any(op, mil::scatter, mil::scatter_along_axis)) return op.text("mode") == "update";
  return moves_data(op) || is_any(op, mil::select, mil::pad, mil::upsample_nearest_neighbor) ||
         (op.is(mil::cast) && is_float(op.output()));
}

bool takes_extreme(const Op& op) {
  return is_any(op, mil::minimum, mil::maximum, mil::relu, mil::reduce_max, mil::reduce_min, mil::max_pool);
}

// Like sigmoid, the op gives one finite result for all huge numbers of a sign, infinity included.
bool levels_off(const Op& op) {
  if (op.output().dtype() == DType::boolean && op.inputs.size() == 2) {
    return std::ranges::any_of(op.inputs, [](Value x) { return x.constant() && is_all_finite(x); });
  }
  return is_any(op, mil::sigmoid, mil::tanh, mil::erf, mil::atan, mil::sign);
}

// Whatever depends on an infinity or NaN in this operand is itself infinite or NaN.
bool passes_on(const Op& op, size_t operand) {
  if (op.is(mil::real_div)) return operand == 0;
  if (op.is(mil::pow)) return operand == 0 && op[1].scalar().value_or(0) > 0;
  if (op.is(mil::leaky_relu)) return op.real("alpha") != 0;
  return copies(op) ||
         is_any(op, mil::add, mil::sub, mil::mul, mil::abs, mil::sqrt, mil::log, mil::floor, mil::ceil,
                mil::round, mil::matmul, mil::linear, mil::conv, mil::conv_transpose, mil::avg_pool,
                mil::reduce_sum, mil::reduce_mean, mil::reduce_prod, mil::cumsum, mil::layer_norm);
}

class Overflows {
 public:
  Overflows(const Program& program, const Program& source) : facts_(program.value_count()) {
    for (size_t i = 0; i < program.inputs.size(); ++i) {
      facts(program.inputs[i].value).range = limits_of(source.inputs[i].value.dtype());
    }
    for (const mil::Port& port : program.outputs) facts(port.value).only_scores = false;
    for (size_t i = program.ops.size(); i-- > 0;) look_back(*program.ops[i]);
  }

  Values rewrite(const Op& op, Operands in) {
    // The weights of a product are not scanned: no bound on them would prove much.
    if (!is_heavy(op)) describe_operands(op);
    Facts& result = facts(op.output());
    const bool masks = masks_scores(op);
    inherit_roles(op, masks);
    for (size_t i = 0; i < in.size(); ++i) {
      if (!is_float(op[i])) continue;
      if (masks) limit(op[i], in[i]);
      if (must_test(op, i)) test(op[i], in[i]);
    }
    const Values out = mil::emit_like(op, in);
    if (!is_float(op.output())) return out;
    derive(op);
    if (result.infinite && !result.only_scores) test(op.output(), out[0]);
    for (const Value other : op.outputs.subspan(1)) facts(other).range = limits_of(other.dtype());
    return out;
  }

  Guard guard{Fault::overflow};

 private:
  struct Facts {
    Range range{-HUGE_VAL, HUGE_VAL};  // of its finite elements
    Overflow overflow = Overflow::none;
    bool own_overflow = false;  // only its producer, an elementwise op, can have overflowed
    bool infinite = false;      // it may hold an infinity that the model means
    bool mask = false;          // it may hold a mask's values, infinite or very low
    bool activation = false;    // it comes from a product, or from fp32 data
    bool only_scores = true;    // it reaches nothing but softmax, by way of masking, scaling and movement
  };

  Facts& facts(Value x) { return facts_[x.id()]; }

  static bool keeps_mask(const Op& op) { return copies(op) || applies_mask(op) || op.is(mil::mul); }

  void look_back(const Op& op) {
    const bool scores = op.is(mil::softmax) || (facts(op.output()).only_scores && keeps_mask(op));
    for (const Value x : op.inputs) {
      if (x) facts(x).only_scores &= scores;
    }
  }

  void describe_operands(const Op& op) {
    for (const Value x : op.inputs) {
      if (!x) continue;
      Facts& known = facts(x);
      if (!is_float(x)) {
        if (op.is(mil::cast)) known.range = range_of(x);
      } else if (x.constant()) {
        known.range = range_of(x);
        known.infinite = !is_all_finite(x);
        known.mask = known.infinite || known.range.low <= kMasked;
      }
    }
  }

  // A mask that the caller feeds is known only by what it is added to.
  bool is_mask(Value x) {
    const Facts& known = facts(x);
    return known.mask || (!known.activation && known.range.low <= kMasked);
  }

  template <class Test>
  static bool any_float(const Op& op, const Test& test) {
    return std::ranges::any_of(op.inputs, [&](Value x) { return is_float(x) && test(x); });
  }

  bool masks_scores(const Op& op) {
    return applies_mask(op) && op.output().dtype() == DType::fp16 && facts(op.output()).only_scores &&
           any_float(op, [&](Value x) { return is_mask(x); }) &&
           any_float(op, [&](Value x) { return facts(x).activation; });
  }

  void inherit_roles(const Op& op, bool masks) {
    Facts& result = facts(op.output());
    const auto any_is = [&](bool Facts::* role) {
      return any_float(op, [&](Value x) { return facts(x).*role; });
    };
    if (keeps_mask(op) || op.is(mil::sub) || takes_extreme(op)) {
      result.infinite = any_is(&Facts::infinite);
      result.mask = masks || any_is(&Facts::mask);
    }
    if (op.is(mil::log) || (op.is(mil::pad) && !std::isfinite(op.param("constant_val").real))) {
      result.infinite = result.mask = true;
    }
    const bool may_overflow = op.is(mil::cast) && op[0].dtype() == DType::fp32 && !result.mask &&
                              !facts(op[0]).range.within(kFitsHalf);
    result.activation = is_heavy(op) || may_overflow || any_is(&Facts::activation);
  }

  // A saturated mask hides only scores that are much smaller than itself.
  void limit(Value source, Value x) {
    Facts& known = facts(source);
    const bool both_sides = known.activation && !known.mask;
    const Range allowed{both_sides ? -kLargestScore : -HUGE_VAL, kLargestScore};
    if (x.constant()) return;
    if (!known.range.within(allowed) || (both_sides && known.overflow != Overflow::none)) {
      guard.raise(mil::logical_not(mil::less(both_sides ? mil::abs(x) : x, mil::like(x, kLargestScore))));
      known.range = {std::max(known.range.low, allowed.low), std::min(known.range.high, allowed.high)};
    }
    const bool cannot_be_low = known.overflow == Overflow::saturated && known.range.low > -kLargestHalf;
    if (both_sides || cannot_be_low) known.overflow = Overflow::none;
  }

  // Whether the result is still right, or saturated, if this operand is saturated.
  bool keeps_saturation(const Op& op, size_t operand) {
    if (op.output().dtype() == DType::fp32) return false;  // fp32 would have held the real number
    if (copies(op) || takes_extreme(op) || is_any(op, mil::abs, mil::exp, mil::softplus, mil::clip))
      return true;
    if (!is_any(op, mil::add, mil::sub, mil::mul)) return false;
    const Facts& other = facts(op[1 - operand]);
    if (op.is(mil::mul)) return other.range.low >= 1 || other.range.high <= -1;
    // Masks only ever lower a score, so they cannot cancel.
    const bool lowers = op.is(mil::add) && facts(op.output()).only_scores && is_mask(op[operand]) &&
                        other.range.high <= kLargestScore;
    return lowers || other.range.magnitude() <= kSmallTerm;
  }

  bool must_test(const Op& op, size_t operand) {
    const Facts &x = facts(op[operand]), &result = facts(op.output());
    if (x.overflow == Overflow::none) return false;
    const bool saturated = x.overflow == Overflow::saturated;
    // After this op, an overflow would look like one of the model's own infinities.
    if (result.infinite || (result.mask && result.only_scores)) {
      return !(saturated && result.only_scores && keeps_saturation(op, operand));
    }
    if (passes_on(op, operand)) return false;
    if (op.is(mil::softmax)) return !(saturated && x.mask && x.range.high < kLargestHalf);
    return !(saturated && (levels_off(op) || keeps_saturation(op, operand)));
  }

  void test(Value source, Value x) {
    Facts& known = facts(source);
    if (known.overflow == Overflow::none) return;
    if (source.from(mil::abs) && x.from(mil::abs)) {  // as in IsInf
      test((*source.producer())[0], (*x.producer())[0]);
    } else if (known.own_overflow && x.producer()) {
      // An infinity or NaN that an operand already had is no fault.
      Value faults = mil::logical_not(is_finite(x));
      for (const Value operand : x.producer()->inputs) {
        if (!is_float(operand) || (operand.constant() && is_all_finite(operand))) continue;
        faults = mil::logical_and(faults, is_finite(operand));
      }
      guard.raise(faults);
    } else {
      guard.raise_unless_finite(x);
    }
    known.overflow = Overflow::none;
  }

  // The range of the result, and what an infinity in it may stand for.
  void derive(const Op& op) {
    Facts& result = facts(op.output());
    Overflow inherited = Overflow::none;
    for (size_t i = 0; i < op.inputs.size(); ++i) {
      if (!is_float(op[i]) || facts(op[i]).overflow == Overflow::none || levels_off(op)) continue;
      const bool stays = facts(op[i]).overflow == Overflow::saturated && keeps_saturation(op, i);
      inherited = std::max(inherited, stays ? Overflow::saturated : Overflow::any);
    }
    const Range limits = limits_of(op.output().dtype());
    Range range{-HUGE_VAL, HUGE_VAL};
    if (!is_heavy(op)) range = float_range(op, [&](size_t i) { return facts(op[i]).range; });
    result.range = {std::clamp(range.low, limits.low, limits.high),
                    std::clamp(range.high, limits.low, limits.high)};
    // A clip or exp whose range fits fp16 leaves no infinity.
    const bool bounded = is_any(op, mil::clip, mil::exp) && result.range.magnitude() < kLargestHalf;
    result.overflow = bounded ? Overflow::none : inherited;
    // An lstm's states grow by at most 1 in a step.
    if (op.output().dtype() != DType::fp16 || range.within(kFitsHalf) || op.is(mil::lstm)) return;
    // A partial sum may overflow with either sign, and a divisor may have vanished.
    const bool keeps_sign =
        is_any(op, mil::cast, mil::add, mil::sub, mil::mul, mil::exp, mil::sinh, mil::cosh);
    result.own_overflow = inherited == Overflow::none && mil::is_elementwise(op);
    result.overflow = std::max(inherited, keeps_sign ? Overflow::saturated : Overflow::any);
  }

  std::vector<Facts> facts_;  // by value
};

}  // namespace

Program guard_overflow(const Program& program, mil::Context& context, const Program& source) {
  Overflows overflows(program, source);
  return mil::rewrite(program, context,
                      {.op = [&](const Op& op, Operands in) { return overflows.rewrite(op, in); },
                       .finally = [&](mil::Builder& b) { overflows.guard.add_output(b); }});
}

}  // namespace coreml_ep::coreml
