// Ops on a KV cache whose filled length is data, and may differ across the batch.
#pragma once

#include "mil/ops/elementwise.h"

namespace coreml_ep::mil {

namespace detail {
void extend_cache_type(const Op& op, OutputTypes& out);
Values expand_extend_cache(const Op& op);
Values expand_clear_tail(const Op& op);
}  // namespace detail

// [B, G, length, D]: for entry b, the first kept[b] rows of past [B, G, P, D], then fresh [B, G, S, D], then
// zeros. `kept` is int32, and a count that does not fit is an error.
inline constexpr Def<Value(Value fresh, Value past, Value kept, int64_t length)> extend_cache{
    "extend_cache",
    "fresh past? kept length",
    {Domain::any, detail::extend_cache_type, nullptr, detail::expand_extend_cache}};

// values [B, G, T, D] with zeros from row lengths[b] on, since a weight of 0 does not hide a NaN. It is only
// for an attention that masks those rows, which may then stop at each entry's length. `lengths` is int32.
inline constexpr Def<Value(Value values, Value lengths)> clear_tail{
    "clear_tail", "values lengths", {Domain::mixed, same_type, nullptr, detail::expand_clear_tail}};

}  // namespace coreml_ep::mil
