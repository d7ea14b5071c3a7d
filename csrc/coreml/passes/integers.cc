// Narrows int64 to int32 and makes indices safe. What the CPU would compute differently, or report as an
// error, raises the guard instead.
#include "coreml/guard.h"
#include "coreml/range.h"
#include "mil/ops/linear.h"
#include "mil/ops/reduction.h"
#include "mil/ops/tensor.h"

namespace coreml_ep::coreml {
namespace {

// Overflow is found by repeating the op in fp32, whose steps are 128 apart just below 2^31.
constexpr double kNearOverflow = 2147483648.0 - 1024;

bool fits_int32(Range range) { return range.within(limits_of(DType::int32)); }

class Narrowing {
 public:
  Values rewrite(const Op& op, Operands operands) {
    Values in = operands;
    for (Value& x : in) {
      if (x && x.dtype() == DType::int64) x = narrow_constant(op, x, operands);
    }
    const bool is_int64 = op.output().dtype() == DType::int64;
    if (op.is(mil::cast) && is_int64) {
      if (in[0].dtype() == DType::fp32) raise_if_large(in[0]);
      return {mil::cast(in[0], DType::int32)};
    }
    if (op.is(mil::pad) && is_int64) check_fill(op.param("constant_val").real);
    if (is_lookup(op)) in[1] = safe_indices(in[1], in[0].dim(op.integer("axis")));
    if (op.is(mil::floor_div) && mil::is_integer(in[1].dtype())) in[1] = safe_divisor(in[1]);
    const Values out = mil::emit_like(op, in);
    if (is_int64 && can_overflow(op) && !stays_in_range(out[0], op)) raise_if_large(in_fp32(op, in));
    return out;
  }

  Guard guard{Fault::integer};

 private:
  static void check_fill(double value) {
    if (fits_int32({value, value})) return;
    mil::fail("the padding value is beyond int32, Core ML's widest integer type.");
  }

  static bool can_overflow(const Op& op) {
    if (is_any(op, mil::scatter, mil::scatter_along_axis)) {
      return op.text("mode") == "add" || op.text("mode") == "mul";
    }
    return is_any(op, mil::add, mil::sub, mil::mul, mil::pow, mil::abs, mil::reduce_sum, mil::reduce_prod,
                  mil::cumsum, mil::matmul);
  }

  static bool stays_in_range(Value result, const Op& op) {
    const Op* narrowed = result.from(*op.def);
    return narrowed && fits_int32(unwrapped_range(*narrowed));
  }

  static Value in_fp32(const Op& op, Values in) {
    for (size_t i = 0; i < in.size(); ++i) {
      if (i != 1 || !is_lookup(op)) in[i] = mil::cast(in[i], DType::fp32);
      // Huge products that cancel would leave nothing but fp32's rounding error.
      if (op.is(mil::matmul)) in[i] = mil::abs(in[i]);
    }
    return mil::emit_like(op, in)[0];
  }

  // A constant beyond int32 is a sentinel if clamping it cannot change the result: a bound that never
  // binds, or one side of a comparison. Any other is data, which Core ML cannot hold.
  Value narrow_constant(const Op& op, Value x, Operands operands) {
    const Range range = range_of(x), limits = limits_of(DType::int32);
    if (range.within(limits)) return mil::cast(x, DType::int32);
    if (op.output().dtype() == DType::boolean && operands.size() == 2) {
      const Value other = operands[operands[0] == x ? 1 : 0];
      if (range.high > limits.high) guard.raise(mil::equal(other, mil::like(other, limits.high)));
      if (range.low < limits.low) guard.raise(mil::equal(other, mil::like(other, limits.low)));
    } else if (!(op.is(mil::minimum) && range.low >= limits.low) &&
               !(op.is(mil::maximum) && range.high <= limits.high)) {
      mil::fail("a constant operand of ", op.def->name, " is beyond int32, Core ML's widest integer type.");
    }
    return mil::cast(clamp(x, limits), DType::int32);
  }

  static Value clamp(Value x, Range to) {
    return mil::minimum(mil::maximum(x, mil::like(x, to.low)), mil::like(x, to.high));
  }

  Value safe_indices(Value indices, int64_t size) {
    const Range range = range_of(indices), valid{0, static_cast<double>(size - 1)};
    if (range.low < 0) {
      indices = mil::select(mil::less(indices, mil::like(indices, 0)), indices + (valid.high + 1), indices);
    }
    if (range.within({-valid.high - 1, valid.high})) return indices;
    if (indices.constant()) mil::fail("a constant index is out of range for an axis of size ", size, ".");
    const Value clamped = clamp(indices, valid);
    guard.raise(mil::not_equal(clamped, indices));
    return clamped;
  }

  Value safe_divisor(Value y) {
    const Range range = range_of(y);
    if (range.low > 0 || range.high < 0) return y;
    const Value is_zero = mil::equal(y, mil::like(y, 0));
    guard.raise(is_zero);
    return mil::select(is_zero, mil::like(y, 1), y);
  }

  void raise_if_large(Value x) { guard.raise(mil::greater_equal(mil::abs(x), mil::like(x, kNearOverflow))); }
};

}  // namespace

Program narrow_integers(const Program& program, mil::Context& context) {
  Narrowing narrowing;
  return mil::rewrite(program, context,
                      {.op = [&](const Op& op, Operands in) { return narrowing.rewrite(op, in); },
                       .finally = [&](mil::Builder& b) { narrowing.guard.add_output(b); }});
}

}  // namespace coreml_ep::coreml
