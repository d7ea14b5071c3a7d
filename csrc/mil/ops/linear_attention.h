// Linear attention as one op, so that the CPU keeps each head's state in cache from token to token.
// Core ML gets matrix products over chunks of tokens.
#pragma once

#include "mil/op_def.h"

namespace coreml_ep::mil {

namespace detail {
void linear_attention_type(const Op& op, OutputTypes& out);
Values expand_linear_attention(const Op& op);
}  // namespace detail

// Each of H heads has a state S [K, V], and does this for each token:
//
//   S = exp(decay) · S                      decay is [B, T, H, 1], or [B, T, H, K] to scale each row
//   update = beta · (value − key · S)       beta is [B, T, H]; without it, the update is the value
//   S = S + keyᵀ · update
//   y = scale · query · S
//
// The state is [B, H, K, V] and the value [B, T, H, V]. The key [B, T, G, K] and the query [B, T, Q, K] may
// have fewer heads, each of which serves adjacent states. With Q > H, each state serves adjacent query heads.
// With int32 `offsets` [N + 1], which rise from 0 to T, B is 1 and the tokens are N sequences with a state
// each.
//
// The results are the last state, y [B, T, max(Q, H), V] and, with `shows_updates`, the updates [B, T, H, V].
// No operand is empty.
inline constexpr Def<Values(Value state, Value query, Value key, Value value, Value decay, Value beta,
                            Value offsets, double scale, bool shows_updates)>
    linear_attention{
        "linear_attention",
        "state query key value decay? beta? offsets? scale shows_updates",
        {Domain::mixed, detail::linear_attention_type, nullptr, detail::expand_linear_attention}};

struct LinearAttention {
  enum Operand : uint8_t { kState, kQuery, kKey, kValue, kDecay, kBeta, kOffsets };
};

}  // namespace coreml_ep::mil
