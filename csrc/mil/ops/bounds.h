// A check of integers that are data, such as lengths and positions, which unlike indices may not be negative.
#pragma once

#include "mil/op_def.h"

namespace coreml_ep::mil {

namespace detail {
void check_bounds_type(const Op& op, OutputTypes& out);
Values expand_check_bounds(const Op& op);
}  // namespace detail

// The int64 tensor x itself. An element outside [0, largest] is an error, which calls it `noun`.
inline constexpr Def<Value(Value x, int64_t largest, std::string_view noun)> check_bounds{
    "check_bounds",
    "x largest noun",
    {Domain::numbers, detail::check_bounds_type, nullptr, detail::expand_check_bounds}};

}  // namespace coreml_ep::mil
