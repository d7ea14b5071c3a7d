// The product of a sparse matrix and a dense one. Only the CPU back end runs it.
#pragma once

#include "mil/ops/representation.h"

namespace coreml_ep::mil {

namespace detail {
void sparse_product_type(const Op& op, OutputTypes& out);
}  // namespace detail

// The sparse matrix stores `elements` [S]. With `row_starts`, their `places` are CSR's columns [S], and
// without, COO's coordinates [S, 2]. After the transposition, if any, it has `rows` rows. y is [K, N].
inline constexpr Def<Value(Value elements, Value places, Value row_starts, Value y, int64_t rows,
                           bool transpose)>
    sparse_product{"sparse_product",
                   "elements places row_starts? y rows transpose",
                   {Domain::any, detail::sparse_product_type, nullptr, refuse_on_core_ml}};

}  // namespace coreml_ep::mil
