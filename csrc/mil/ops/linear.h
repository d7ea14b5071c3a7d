// Matrix products, and attention as one op so that its scores need never be stored.
#pragma once

#include "mil/op_def.h"

namespace coreml_ep::mil {

namespace detail {
void matmul_type(const Op& op, OutputTypes& out);
void linear_type(const Op& op, OutputTypes& out);
void attention_type(const Op& op, OutputTypes& out);
Values expand_attention(const Op& op);
}  // namespace detail

// Both operands have rank 2 or more. Their leading axes broadcast.
inline constexpr Def<Value(Value x, Value y, bool transpose_x, bool transpose_y)> matmul{
    "matmul", "x y transpose_x transpose_y", {Domain::numbers, detail::matmul_type}};
// x [..., K], weight [N, K], bias [N]. Builders emit matmul and add, which need no transposed weight.
inline constexpr Def<Value(Value x, Value weight, Value bias)> linear{
    "linear", "x weight bias?", {Domain::floats, detail::linear_type}};

// softmax(scale * query · keyᵀ + mask) · value, for query [B, H, S, D], key [B, G, T, D] and value
// [B, G, T, E], where each of the G heads serves H / G adjacent query heads. The mask has rank 4 and
// broadcasts to [B, H, S, T]. With `causal`, query i sees the keys up to i + causal_offset, which is >= 0.
// Hiding a key adds to its score, so a NaN there still counts. `keep`, which broadcasts like the mask,
// discards scores instead: those where it is 0, which the mask must hide too, and then also those that
// `causal` hides.
using AttentionDef = Def<Value(Value query, Value key, Value value, Value mask, Value keep, double scale,
                               bool causal, int64_t causal_offset)>;
inline constexpr AttentionDef attention{
    "attention",
    "query key value mask? keep? scale causal causal_offset",
    {Domain::floats, detail::attention_type, nullptr, detail::expand_attention}};
// The same, but a query whose weights are NaN, because it may see no key, gives zeros.
inline constexpr AttentionDef guarded_attention{
    "guarded_attention",
    "query key value mask? keep? scale causal causal_offset",
    {Domain::floats, detail::attention_type, nullptr, detail::expand_attention}};

// Attention written out in three stages, for callers that change or show the scores between them.
Value attention_scores(Value query, Value key, double scale);
Value mask_scores(Value scores, Value mask, Value keep, std::optional<int64_t> causal_offset);
Value weigh_values(Value weights, Value value);

Value dot(Value x, Value y);  // NumPy's matmul, which also takes vectors

}  // namespace coreml_ep::mil
