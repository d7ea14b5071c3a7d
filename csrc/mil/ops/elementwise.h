// Ops that compute each element on its own, with NumPy's broadcasting.
// Integer arithmetic wraps, and integer division by zero is an error.
#pragma once

#include "mil/op_def.h"

namespace coreml_ep::mil {

void same_type(const Op& op, OutputTypes& out);  // as the first operand

namespace detail {
void map_type(const Op& op, OutputTypes& out);
void broadcast_type(const Op& op, OutputTypes& out);
void comparison_type(const Op& op, OutputTypes& out);
void select_type(const Op& op, OutputTypes& out);
void cast_type(const Op& op, OutputTypes& out);
void gelu_type(const Op& op, OutputTypes& out);
Value skip_cast(const Op& op);
Values expand_trunc_div(const Op& op);
Values expand_trunc_mod(const Op& op);
Values expand_floor_mod(const Op& op);
Values expand_hard_swish(const Op& op);
inline constexpr Semantics kFloatMap{Domain::floats, detail::map_type};
inline constexpr Semantics kArithmetic{Domain::numbers, broadcast_type};
inline constexpr Semantics kComparison{Domain::numbers, comparison_type};
inline constexpr Semantics kLogic{Domain::bools, broadcast_type};
}  // namespace detail

using Unary = Def<Value(Value x)>;
using Binary = Def<Value(Value x, Value y)>;

inline constexpr Unary identity{"identity", "x", {Domain::any, detail::map_type}};
inline constexpr Unary abs{"abs", "x", {Domain::numbers, detail::map_type}};
inline constexpr Unary sign{"sign", "x", {Domain::numbers, detail::map_type}};
inline constexpr Unary logical_not{"logical_not", "x", {Domain::bools, detail::map_type}};
inline constexpr Unary acos{"acos", "x", detail::kFloatMap};
inline constexpr Unary asin{"asin", "x", detail::kFloatMap};
inline constexpr Unary atan{"atan", "x", detail::kFloatMap};
inline constexpr Unary atanh{"atanh", "x", detail::kFloatMap};
inline constexpr Unary ceil{"ceil", "x", detail::kFloatMap};
inline constexpr Unary cos{"cos", "x", detail::kFloatMap};
inline constexpr Unary cosh{"cosh", "x", detail::kFloatMap};
inline constexpr Unary erf{"erf", "x", detail::kFloatMap};
inline constexpr Unary exp{"exp", "x", detail::kFloatMap};
inline constexpr Unary floor{"floor", "x", detail::kFloatMap};
inline constexpr Unary log{"log", "x", detail::kFloatMap};      // with an epsilon of 0
inline constexpr Unary rsqrt{"rsqrt", "x", detail::kFloatMap};  // with an epsilon of 0
inline constexpr Unary round{"round", "x", detail::kFloatMap};  // ties to even, which a device may not do
inline constexpr Unary sin{"sin", "x", detail::kFloatMap};
inline constexpr Unary sinh{"sinh", "x", detail::kFloatMap};
inline constexpr Unary sqrt{"sqrt", "x", detail::kFloatMap};
inline constexpr Unary tan{"tan", "x", detail::kFloatMap};
inline constexpr Unary tanh{"tanh", "x", detail::kFloatMap};
inline constexpr Unary relu{"relu", "x", detail::kFloatMap};
inline constexpr Unary sigmoid{"sigmoid", "x", detail::kFloatMap};
inline constexpr Unary silu{"silu", "x", detail::kFloatMap};
inline constexpr Unary softplus{"softplus", "x", detail::kFloatMap};
// x * sigmoid_hard(x, 1/6, 1/2)
inline constexpr Unary hard_swish{
    "hard_swish", "x", {Domain::floats, detail::map_type, nullptr, detail::expand_hard_swish}};

inline constexpr std::string_view kGeluExact = "EXACT", kGeluTanh = "TANH_APPROXIMATION";
inline constexpr Def<Value(Value x, std::string_view mode)> gelu{
    "gelu", "x mode", {Domain::floats, detail::gelu_type}};
inline constexpr Def<Value(Value x, double alpha)> leaky_relu{"leaky_relu", "x alpha", detail::kFloatMap};
inline constexpr Def<Value(Value x, double alpha)> elu{"elu", "x alpha", detail::kFloatMap};
// min(max(x, alpha), beta), with alpha < beta
inline constexpr Def<Value(Value x, double alpha, double beta)> clip{"clip", "x alpha beta",
                                                                     detail::kFloatMap};
// clip(alpha * x + beta, 0, 1)
inline constexpr Def<Value(Value x, double alpha, double beta)> sigmoid_hard{"sigmoid_hard", "x alpha beta",
                                                                             detail::kFloatMap};
// Floats become integers by truncation. A 4-bit type can be a source only.
inline constexpr Def<Value(Value x, DType dtype)> cast{
    "cast", "x dtype", {Domain::any, detail::cast_type, detail::skip_cast}};

inline constexpr Binary add{"add", "x y", detail::kArithmetic};
inline constexpr Binary sub{"sub", "x y", detail::kArithmetic};
inline constexpr Binary mul{"mul", "x y", detail::kArithmetic};
inline constexpr Binary real_div{"real_div", "x y", {Domain::floats, detail::broadcast_type}};
inline constexpr Binary floor_div{"floor_div", "x y", detail::kArithmetic};
inline constexpr Binary pow{"pow", "x y", detail::kArithmetic};
inline constexpr Binary maximum{"maximum", "x y", detail::kArithmetic};  // NaN wins
inline constexpr Binary minimum{"minimum", "x y", detail::kArithmetic};
// C's integer division and fmod, and Python's %. MIL's own mod has no agreed sign, so it is not used.
inline constexpr Binary trunc_div{
    "trunc_div", "x y", {Domain::numbers, detail::broadcast_type, nullptr, detail::expand_trunc_div}};
inline constexpr Binary trunc_mod{
    "trunc_mod", "x y", {Domain::numbers, detail::broadcast_type, nullptr, detail::expand_trunc_mod}};
inline constexpr Binary floor_mod{
    "floor_mod", "x y", {Domain::numbers, detail::broadcast_type, nullptr, detail::expand_floor_mod}};

inline constexpr Binary equal{"equal", "x y", detail::kComparison};
inline constexpr Binary not_equal{"not_equal", "x y", detail::kComparison};
inline constexpr Binary less{"less", "x y", detail::kComparison};
inline constexpr Binary less_equal{"less_equal", "x y", detail::kComparison};
inline constexpr Binary greater{"greater", "x y", detail::kComparison};
inline constexpr Binary greater_equal{"greater_equal", "x y", detail::kComparison};
inline constexpr Binary logical_and{"logical_and", "x y", detail::kLogic};
inline constexpr Binary logical_or{"logical_or", "x y", detail::kLogic};
inline constexpr Binary logical_xor{"logical_xor", "x y", detail::kLogic};

inline constexpr Def<Value(Value cond, Value a, Value b)> select{
    "select", "cond a b", {Domain::any, detail::select_type}};

bool is_elementwise(const Op& op);  // one of the above

Value like(Value x, double number);  // a scalar of x's type

Value operator+(Value x, Value y);
Value operator-(Value x, Value y);
Value operator*(Value x, Value y);
Value operator/(Value x, Value y);  // real_div, or trunc_div for integers
inline Value operator+(Value x, double y) { return x + like(x, y); }
inline Value operator-(Value x, double y) { return x - like(x, y); }
inline Value operator*(Value x, double y) { return x * like(x, y); }
inline Value operator/(Value x, double y) { return x / like(x, y); }
inline Value operator-(double x, Value y) { return like(y, x) - y; }
inline Value operator/(double x, Value y) { return like(y, x) / y; }
inline Value operator-(Value x) { return x * -1.0; }

}  // namespace coreml_ep::mil
