// Attention to a KV cache for a model that also wants the scores, which then have to be stored.
#pragma once

#include "mil/op_def.h"

namespace coreml_ep::mil {

namespace detail {
void shown_attention_type(const Op& op, OutputTypes& out);
Values expand_shown_attention(const Op& op);
}  // namespace detail

// What cached_attention gives, and then its scores [B, H, S, rows], before or after the softmax. A key that a
// query does not see has 0.
inline constexpr Def<Values(Value query, Value keys, Value values, Value starts, Value lengths, Value bias,
                            Value sink, Value key_scale, Value value_scale, int64_t rows, double scale,
                            double softcap, bool causal, int64_t window, bool slides_on, bool after_softmax)>
    shown_attention{"shown_attention",
                    "query keys values starts lengths bias? sink? key_scale? value_scale? "
                    "rows scale softcap causal window slides_on after_softmax",
                    {Domain::mixed, detail::shown_attention_type, nullptr, detail::expand_shown_attention}};

}  // namespace coreml_ep::mil
