// Arithmetic, comparison, logic and casts.
#include <cmath>
#include <cstring>
#include <limits>

#include "mil/ops/representation.h"
#include "mil/ops/tensor.h"
#include "onnx/choice.h"
#include "onnx/vocabulary.h"

namespace coreml_ep::onnx {
namespace {

using mil::like;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

Value fold(const mil::Binary& op, Inputs in) {
  Value result = in[0];
  for (size_t i = 1; i < in.size(); ++i) result = op(result, in[i]);
  return result;
}

NodeBuilder variadic(const mil::Binary& op) {
  return [&op](Node&) -> Emitter { return [&op](Builder&, Inputs in) { return fold(op, in); }; };
}

// A partial sum may overflow fp16 where the result does not.
Value sum_in_fp32(Inputs in) {
  Values terms;
  for (const Value x : in.values) terms.push_back(x.dtype() == DType::fp16 ? mil::cast(x, DType::fp32) : x);
  return fold(mil::add, {terms});
}

Value sum(Inputs in) {
  return in.size() <= 2 ? fold(mil::add, in) : mil::cast(sum_in_fp32(in), in[0].dtype());
}

Value mean(Inputs in) { return mil::cast(sum_in_fp32(in) / static_cast<double>(in.size()), in[0].dtype()); }

Emitter mod(Node& node) { return binary(node.flag("fmod") ? mil::trunc_mod : mil::floor_mod)(node); }

// The result has the base's type, whatever the exponent's.
Value power(Value x, Value y) {
  const DType type = x.dtype();
  if (type == DType::fp16 && y.dtype() != type) return mil::cast(power(mil::cast(x, DType::fp32), y), type);
  return mil::pow(x, mil::cast(y, type));
}

bool is_one_whole_number(const GraphValue& value) {
  float number = 0;
  if (dtype_of_onnx(value.onnx_type) != DType::fp32 || !value.data || value.data->size() != sizeof number) {
    return false;
  }
  std::memcpy(&number, value.data->bytes().get(), sizeof number);
  return number == std::trunc(number) && std::abs(number) < 0x1p31F;
}

// A fractional power of integers is truncated, so fp32's rounding would give other integers.
Emitter pow(Node& node) {
  const bool mixed = !mil::is_float(node.input_type(0)) && mil::is_float(node.input_type(1));
  if (!mixed || is_one_whole_number(node.input(1))) return binary(power)(node);
  node.only_on_cpu("raising integers to a power that may be a fraction needs double precision");
  return [](Builder&, Inputs in) {
    return mil::cast(power(mil::cast(in[0], DType::fp64), in[1]), in[0].dtype());
  };
}

// log(|x| + sqrt(x² + 1)) cancels near 0 and overflows far from it, so each range has its own formula.
Value asinh(Value x) {
  // Each form gets only numbers that it can take, or Core ML's guard would see an overflow in the other.
  const Value size = mil::abs(x), small = mil::clip(x, -1, 1), large = mil::maximum(size, like(x, 1));
  const Value near = mil::atanh(small * mil::rsqrt(small * small + 1.0)), inverse = 1.0 / large;
  const Value far = mil::log(large) + mil::log(mil::sqrt(inverse * inverse + 1.0) + 1.0);
  return mil::select(mil::less(size, like(x, 1)), near, far * mil::sign(x));
}

// log(x + sqrt(x² - 1)) likewise cancels near 1 and overflows far from it.
Value acosh(Value x) {
  const Value near = mil::atanh(mil::sqrt(x - 1.0) * mil::rsqrt(x + 1.0)) * 2.0, inverse = 1.0 / x;
  const Value far = mil::log(x) + mil::log(mil::sqrt(1.0 - inverse * inverse) + 1.0);
  return mil::select(mil::less(x, like(x, 2)), near, far);
}

Value equal(Value x, Value y) {
  return x.dtype() == DType::boolean ? mil::logical_not(mil::logical_xor(x, y)) : mil::equal(x, y);
}

Emitter is_inf(Node& node) {
  const bool negative = node.flag("detect_negative", /*otherwise=*/true);
  const bool positive = node.flag("detect_positive", /*otherwise=*/true);
  return [=](Builder& b, Inputs in) {
    const Value x = in[0];
    if (!negative && !positive) return mil::full(b.scalar(DType::boolean, 0), x.shape());
    return mil::equal(negative && positive ? mil::abs(x) : x, like(x, positive ? kInfinity : -kInfinity));
  };
}

// Where the lower bound exceeds the upper, the upper wins.
Value clamp(Value x, Value low, Value high) {
  if (mil::is_float(x.dtype()) && low) {
    const auto min = low.scalar(), max = high ? high.scalar() : std::nullopt;
    if (min && max && *min < *max) return mil::clip(x, *min, *max);
    if (min == 0.0 && !high) return mil::relu(x);
  }
  if (low) x = mil::maximum(x, mil::reshape(low, {}));
  return high ? mil::minimum(x, mil::reshape(high, {})) : x;
}

Emitter clip(Node& node) {
  const auto min = node.find<float>("min"), max = node.find<float>("max");
  return [=](Builder&, Inputs in) {
    return clamp(in[0], min ? like(in[0], *min) : in[1], max ? like(in[0], *max) : in[2]);
  };
}

// As in ONNX Runtime, a float goes to the nearest integer of less than a byte, and halves away from zero.
Value nearest_whole(Value x) {
  const Value size = mil::abs(x), below = mil::floor(size);
  return mil::select(mil::less(size - below, like(x, 0.5)), below, below + 1) * mil::sign(x);
}

Emitter cast(Node& node) {
  node.needs_only_shape(1);  // of CastLike
  node.ignore("to");
  const DType to = node.output_type(0), from = mil::working_type(node.input_type(0));
  const bool rounds = mil::bits_of(to) < 8 && mil::is_integer(mil::working_type(to)) && mil::is_float(from);
  const mil::Encoding how{node.flag("saturate", /*otherwise=*/true),
                          choice<mil::Encoding::Rounding>(node, "round_mode", {"up", "down", "nearest"})};
  return [=](Builder&, Inputs in) {
    return mil::convert(rounds ? nearest_whole(mil::cast(in[0], from)) : in[0], to, how);
  };
}

Value where(Inputs in) { return mil::select(in[0], in[1], in[2]); }

const Operators kOperators{
    {"Abs", unary(mil::abs)},
    {"Acos", unary(mil::acos)},
    {"Acosh", unary(acosh)},
    {"Add", binary(mil::add)},
    {"And", binary(mil::logical_and)},
    {"Asin", unary(mil::asin)},
    {"Asinh", unary(asinh)},
    {"Atan", unary(mil::atan)},
    {"Atanh", unary(mil::atanh)},
    {"Cast", cast},
    {"CastLike", cast},
    {"Ceil", unary(mil::ceil)},
    {"Clip", clip},
    {"Cos", unary(mil::cos)},
    {"Cosh", unary(mil::cosh)},
    {"Div", binary([](Value x, Value y) { return x / y; })},
    {"Equal", binary(equal)},
    {"Erf", unary([](Value x) { return mil::cast(mil::erf(as_float(x)), x.dtype()); })},
    {"Exp", unary(mil::exp)},
    {"Floor", unary(mil::floor)},
    {"Greater", binary(mil::greater)},
    {"GreaterOrEqual", binary(mil::greater_equal)},
    {"IsInf", is_inf},
    {"IsNaN", unary([](Value x) { return mil::not_equal(x, x); })},
    {"Less", binary(mil::less)},
    {"LessOrEqual", binary(mil::less_equal)},
    {"Log", unary(mil::log)},
    {"Max", variadic(mil::maximum)},
    {"Mean", of_inputs(mean)},
    {"Min", variadic(mil::minimum)},
    {"Mod", mod},
    {"Mul", binary(mil::mul)},
    {"Neg", unary([](Value x) { return -x; })},
    {"Not", unary(mil::logical_not)},
    {"Or", binary(mil::logical_or)},
    {"Pow", pow},
    {"Reciprocal", unary([](Value x) { return 1.0 / x; })},
    {"Round", unary(mil::round)},
    {"Sign", unary(mil::sign)},
    {"Sin", unary(mil::sin)},
    {"Sinh", unary(mil::sinh)},
    {"Sqrt", unary(mil::sqrt)},
    {"Sub", binary(mil::sub)},
    {"Sum", of_inputs(sum)},
    {"Tan", unary(mil::tan)},
    {"Tanh", unary(mil::tanh)},
    {"Where", of_inputs(where)},
    {"Xor", binary(mil::logical_xor)},
};

}  // namespace
}  // namespace coreml_ep::onnx
