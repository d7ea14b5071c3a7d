#include "mil/ops/elementwise.h"

#include "mil/builder.h"

namespace coreml_ep::mil {
namespace {

const OpFamily family{
    &identity, &abs,           &sign,        &logical_not, &acos,        &asin,      &atan, &atanh,
    &ceil,     &cos,           &cosh,        &erf,         &exp,         &floor,     &log,  &rsqrt,
    &round,    &sin,           &sinh,        &sqrt,        &tan,         &tanh,      &relu, &sigmoid,
    &silu,     &softplus,      &hard_swish,  &gelu,        &leaky_relu,  &elu,       &clip, &sigmoid_hard,
    &cast,     &add,           &sub,         &mul,         &real_div,    &floor_div, &pow,  &maximum,
    &minimum,  &trunc_div,     &trunc_mod,   &floor_mod,   &equal,       &not_equal, &less, &less_equal,
    &greater,  &greater_equal, &logical_and, &logical_or,  &logical_xor, &select};

// x - floor(x / y) * y for x >= 0 and y > 0. An infinite y leaves x as it is.
Value unsigned_mod(Value x, Value y) { return select(less(x, y), x, x - floor_div(x, y) * y); }

}  // namespace

void same_type(const Op& op, OutputTypes& out) { out.add(op[0].dtype(), op[0].shape()); }

namespace detail {

void map_type(const Op& op, OutputTypes& out) { same_type(op, out); }

void broadcast_type(const Op& op, OutputTypes& out) {
  out.add(op[0].dtype(), broadcast(op[0].shape(), op[1].shape()));
}

void comparison_type(const Op& op, OutputTypes& out) {
  out.add(DType::boolean, broadcast(op[0].shape(), op[1].shape()));
}

void select_type(const Op& op, OutputTypes& out) {
  if (op[0].dtype() != DType::boolean || op[1].dtype() != op[2].dtype()) {
    fail("select cannot choose by ", op[0].dtype(), " between ", op[1].dtype(), " and ", op[2].dtype());
  }
  out.add(op[1].dtype(), broadcast(op[0].shape(), broadcast(op[1].shape(), op[2].shape())));
}

void cast_type(const Op& op, OutputTypes& out) {
  const DType dtype = op.dtype("dtype");
  if (bits_of(dtype) < 8 && dtype != op[0].dtype()) fail("cannot cast to ", dtype);
  out.add(dtype, op[0].shape());
}

void gelu_type(const Op& op, OutputTypes& out) {
  if (op.text("mode") != kGeluExact && op.text("mode") != kGeluTanh)
    fail("gelu has no mode ", op.text("mode"));
  same_type(op, out);
}

Value skip_cast(const Op& op) { return op[0].dtype() == op.output().dtype() ? op[0] : Value(); }

// The lowest integer has no absolute value, so integers start from floor_div.
Values expand_trunc_div(const Op& op) {
  if (is_integer(op[0].dtype())) {
    const Value below = floor_div(op[0], op[1]);
    const Value rounded_away = logical_and(less(below, like(below, 0)), not_equal(below * op[1], op[0]));
    return {below + cast(rounded_away, below.dtype())};
  }
  return {floor_div(abs(op[0]), abs(op[1])) * (sign(op[0]) * sign(op[1]))};
}

Values expand_trunc_mod(const Op& op) {
  if (is_integer(op[0].dtype())) return {op[0] - expand_trunc_div(op)[0] * op[1]};
  return {unsigned_mod(abs(op[0]), abs(op[1])) * sign(op[0])};
}

Values expand_floor_mod(const Op& op) {
  if (is_integer(op[0].dtype())) return {op[0] - floor_div(op[0], op[1]) * op[1]};
  const Value rest = expand_trunc_mod(op)[0];
  return {select(less(sign(rest) * sign(op[1]), like(rest, 0)), rest + op[1], rest)};
}

Values expand_hard_swish(const Op& op) { return {op[0] * sigmoid_hard(op[0], 1.0 / 6, 0.5)}; }

}  // namespace detail

bool is_elementwise(const Op& op) {
  const auto rule = op.def->infer;  // no other family uses these
  return rule == detail::map_type || rule == detail::broadcast_type || rule == detail::comparison_type ||
         rule == detail::select_type || rule == detail::cast_type || rule == detail::gelu_type;
}

Value like(Value x, double number) { return x.builder().scalar(x.dtype(), number); }

Value operator+(Value x, Value y) { return add(x, y); }
Value operator-(Value x, Value y) { return sub(x, y); }
Value operator*(Value x, Value y) { return mul(x, y); }
Value operator/(Value x, Value y) { return is_float(x.dtype()) ? real_div(x, y) : trunc_div(x, y); }

}  // namespace coreml_ep::mil
