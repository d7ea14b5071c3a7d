// Keeps each op within the element types that MIL defines it for, and pins down what a cast does.
#include "coreml/range.h"
#include "mil/ops/elementwise.h"
#include "mil/ops/tensor.h"

namespace coreml_ep::coreml {
namespace {

bool is_small_integer(DType dtype) { return mil::is_integer(dtype) && mil::bits_of(dtype) < 32; }

bool refuses(const Op& op, DType dtype) {
  if (dtype == DType::boolean) return is_lookup(op);
  return is_small_integer(dtype) &&
         is_any(op, mil::concat, mil::tile, mil::select, mil::scatter, mil::scatter_along_axis);
}

Value in_int32(const Op& op, Values in) {
  const DType dtype = op.output().dtype();
  for (Value& x : in) {
    if (x.dtype() == dtype) x = mil::cast(x, DType::int32);
  }
  return mil::cast(mil::emit_like(op, in)[0], dtype);
}

// MIL does not say whether 0.5 is true, or whether a cast to fewer bits wraps as ONNX's does.
Value defined_cast(Value x, DType dtype) {
  if (dtype == DType::boolean && mil::is_float(x.dtype())) return mil::not_equal(x, mil::like(x, 0));
  const Range limits = limits_of(dtype);
  if (is_small_integer(dtype) && mil::is_integer(x.dtype()) && !range_of(x).within(limits)) {
    const double period = limits.high - limits.low + 1;
    x = mil::cast(x, DType::int32);
    x = x - mil::floor_div(limits.low < 0 ? x - limits.low : x, mil::like(x, period)) * period;
  }
  return mil::cast(x, dtype);
}

}  // namespace

Program widen_types(const Program& program, mil::Context& context) {
  return mil::rewrite(program, context, {[](const Op& op, Operands in) -> Values {
                        if (op.is(mil::cast)) return {defined_cast(in[0], op.output().dtype())};
                        if (refuses(op, op.output().dtype())) return {in_int32(op, in)};
                        return {};
                      }});
}

}  // namespace coreml_ep::coreml
