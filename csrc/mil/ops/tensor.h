// Ops that move elements without arithmetic, and the words built from them.
// Parameters are fully resolved: no -1 or 0 in a shape, and no bound to clamp in a slice.
#pragma once

#include "mil/op_def.h"

namespace coreml_ep::mil {

namespace detail {
void reshape_type(const Op& op, OutputTypes& out);
void transpose_type(const Op& op, OutputTypes& out);
void slice_type(const Op& op, OutputTypes& out);
void reverse_type(const Op& op, OutputTypes& out);
void concat_type(const Op& op, OutputTypes& out);
void tile_type(const Op& op, OutputTypes& out);
void pad_type(const Op& op, OutputTypes& out);
void gather_type(const Op& op, OutputTypes& out);
void gather_along_axis_type(const Op& op, OutputTypes& out);
void scatter_type(const Op& op, OutputTypes& out);
void scatter_along_axis_type(const Op& op, OutputTypes& out);
Value simpler_reshape(const Op& op);
Value simpler_transpose(const Op& op);
Value simpler_concat(const Op& op);
Value skip_if_same_shape(const Op& op);
Value simpler_scatter(const Op& op);
}  // namespace detail

inline constexpr Def<Value(Value x, Ints shape)> reshape{
    "reshape", "x shape", {Domain::any, detail::reshape_type, detail::simpler_reshape}};
inline constexpr Def<Value(Value x, Ints perm)> transpose{
    "transpose", "x perm", {Domain::any, detail::transpose_type, detail::simpler_transpose}};
// For every axis: 0 <= begin <= end <= size, and stride >= 1.
inline constexpr Def<Value(Value x, Ints begin, Ints end, Ints stride)> slice_by_index{
    "slice_by_index", "x begin end stride", {Domain::any, detail::slice_type, detail::skip_if_same_shape}};
inline constexpr Def<Value(Value x, Axes axes)> reverse{
    "reverse", "x axes", {Domain::any, detail::reverse_type}};
inline constexpr Def<Value(Values values, Axis axis)> concat{
    "concat", "values axis", {Domain::any, detail::concat_type, detail::simpler_concat}};
inline constexpr Def<Value(Value x, Ints reps)> tile{
    "tile", "x reps", {Domain::any, detail::tile_type, detail::skip_if_same_shape}};
// `pad` is before and after for each axis in turn, none negative. Modes: "constant", "reflect" (by less
// than the size) and "replicate". Any type and any axis may be padded until the program is legalised.
inline constexpr Def<Value(Value x, Ints pad, std::string_view mode, double constant_val)> pad{
    "pad", "x pad mode constant_val", {Domain::any, detail::pad_type, detail::skip_if_same_shape}};

// Indices are int32 or int64. Until the program is legalised a negative one counts from the end.
// One that is out of range is an error.
using Gather = Def<Value(Value x, Value indices, Axis axis)>;
inline constexpr Gather gather{"gather", "x indices axis", {Domain::any, detail::gather_type}};
// The indices have x's shape on every other axis.
inline constexpr Gather gather_along_axis{
    "gather_along_axis", "x indices axis", {Domain::any, detail::gather_along_axis_type}};

// Modes: "update", "add", "mul", "max", "min".
using Scatter = Def<Value(Value data, Value indices, Value updates, Axis axis, std::string_view mode)>;
// The indices are a vector, and choose whole slices.
inline constexpr Scatter scatter{"scatter",
                                 "data indices updates axis mode",
                                 {Domain::mixed, detail::scatter_type, detail::simpler_scatter}};
// Indices and updates have one shape, which is the data's on every other axis.
inline constexpr Scatter scatter_along_axis{
    "scatter_along_axis",
    "data indices updates axis mode",
    {Domain::mixed, detail::scatter_along_axis_type, detail::simpler_scatter}};

// These take negative axes.
Value slice(Value x, int64_t axis, int64_t begin, int64_t end, int64_t stride = 1);
Value unsqueeze(Value x, int64_t axis);
Value squeeze(Value x, int64_t axis);
Value move_axis(Value x, int64_t from, int64_t to);
Value with_rank(Value x, int64_t rank);                 // puts unit axes in front
Value along_axis(Value x, int64_t axis, int64_t rank);  // a vector, shaped to broadcast along `axis`
Value broadcast_to(Value x, const Shape& shape);
Value full(Value scalar, const Shape& shape);
Value arange(Builder& b, int64_t count, DType dtype = DType::int32);  // 0, 1, ...

}  // namespace coreml_ep::mil
