// The one operation on bits from which arithmetic gives the others. MIL lacks it.
#pragma once

#include "mil/op_def.h"

namespace coreml_ep::mil {

namespace detail {
void bitwise_type(const Op& op, OutputTypes& out);
Values expand_bitwise_and(const Op& op);
}  // namespace detail

// The operands are integers of one shape.
inline constexpr Def<Value(Value x, Value y)> bitwise_and{
    "bitwise_and", "x y", {Domain::numbers, detail::bitwise_type, nullptr, detail::expand_bitwise_and}};

}  // namespace coreml_ep::mil
