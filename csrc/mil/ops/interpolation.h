// Weighted sums of slices along one axis: what resizing and sampling at coordinates have in common.
#pragma once

#include "mil/op_def.h"

namespace coreml_ep::mil {

namespace detail {
void interpolate_type(const Op& op, OutputTypes& out);
Values expand_interpolate(const Op& op);
}  // namespace detail

// Slice p of the result is the sum over t of weights[t, p] * x's slice indices[t, p].
// The indices are int32, and one that is negative or too large is an error.
inline constexpr Def<Value(Value x, Value indices, Value weights, Axis axis)> interpolate{
    "interpolate",
    "x indices weights axis",
    {Domain::mixed, detail::interpolate_type, nullptr, detail::expand_interpolate}};

}  // namespace coreml_ep::mil
