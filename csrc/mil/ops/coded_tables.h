// Gathers from tables that are not plain numbers. Only the chosen slices are decoded.
// An index that is negative or too large is an error.
#pragma once

#include "mil/ops/representation.h"

namespace coreml_ep::mil {

namespace detail {
void gather_packed_type(const Op& op, OutputTypes& out);
void gather_coded_type(const Op& op, OutputTypes& out);
Values expand_gather_packed(const Op& op);
Value simpler_gather_coded(const Op& op);
}  // namespace detail

// Rows of a uint8 matrix, as fp32. Each is whole blocks of a format in ggml_formats.h. Core ML gets the table
// decoded, so there it must be a constant.
inline constexpr Def<Value(Value table, Value indices, int64_t format)> gather_packed{
    "gather_packed",
    "table indices format",
    {Domain::mixed, detail::gather_packed_type, nullptr, detail::expand_gather_packed}};

// `gather`, and then a cast to the table's working type. It becomes those two where Core ML could run them.
inline constexpr Def<Value(Value table, Value indices, Axis axis)> gather_coded{
    "gather_coded",
    "table indices axis",
    {Domain::mixed, detail::gather_coded_type, detail::simpler_gather_coded, refuse_on_core_ml}};

}  // namespace coreml_ep::mil
