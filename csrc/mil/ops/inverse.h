// Matrix inversion, by Gauss-Jordan elimination with partial pivoting. MIL lacks it.
#pragma once

#include "mil/ops/representation.h"

namespace coreml_ep::mil {

namespace detail {
void inverse_type(const Op& op, OutputTypes& out);
Values expand_inverse(const Op& op);
}  // namespace detail

// The inverse of each matrix in x [..., N, N]. A pivot of zero gives infinities and NaN.
inline constexpr Def<Value(Value x)> matrix_inverse{
    "matrix_inverse", "x", {Domain::floats, detail::inverse_type, nullptr, detail::expand_inverse}};
// The same for doubles, on which the builder would expand a composite.
inline constexpr Def<Value(Value x)> fp64_inverse{
    "fp64_inverse", "x", {Domain::floats, detail::inverse_type, nullptr, refuse_on_core_ml}};

}  // namespace coreml_ep::mil
