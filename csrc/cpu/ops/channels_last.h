// The CPU back end's ops on tensors of shape [N, spatial axes..., C], where a position's channels fill
// vectors. layout.cc brings them in. Their parameters are those of the MIL ops; fused.h describes the
// epilogue.
#pragma once

#include "cpu/ops/fused.h"
#include "cpu/steps/conv/window.h"

namespace coreml_ep::cpu {

namespace detail {
void conv_last_type(const Op& op, mil::OutputTypes& out);
void pool_last_type(const Op& op, mil::OutputTypes& out);
void moments_last_type(const Op& op, mil::OutputTypes& out);
inline constexpr std::string_view kConvNames =
    "x weight bias? scale? residual? activation alpha beta strides pad dilations groups";
}  // namespace detail

// Once something has joined its epilogue, the output may have any shape of the right size.
using ConvLast =
    mil::Def<Value(Value x, Value weight, Value bias, Value scale, Value residual, int64_t activation,
                   double alpha, double beta, Ints strides, Ints pad, Ints dilations, int64_t groups)>;
// weight [C_out, C_in / groups, ...], as in MIL
inline constexpr ConvLast conv_last{
    "conv_last", detail::kConvNames, {mil::Domain::floats, detail::conv_last_type}};
// weight [..., C]
inline constexpr ConvLast depthwise_last{
    "depthwise_last", detail::kConvNames, {mil::Domain::floats, detail::conv_last_type}};

inline constexpr mil::Def<Value(Value x, Ints kernel_sizes, Ints strides, Ints pad, bool average,
                                bool exclude_padding_from_average)>
    pool_last{"pool_last",
              "x kernel_sizes strides pad average exclude_padding_from_average",
              {mil::Domain::floats, detail::pool_last_type}};

// For each channel, the mean and 1 / sqrt(variance + epsilon) of its group of adjacent channels over all
// positions. Both have the shape [N, 1..., C].
inline constexpr mil::Def<Values(Value x, int64_t groups, double epsilon)> moments_last{
    "moments_last", "x groups epsilon", {mil::Domain::floats, detail::moments_last_type}};

Window window_of(const Op& op);  // for the convolutions and the pool

// These only rename axes if no element moves, and each undoes the other.
Value to_channels_last(Value x);
Value to_channels_first(Value x);

Value repeat_channels(Value x, int64_t times);  // each one several times in a row

// MIL's conv and conv_transpose for an `x` and a result with their channels last.
Value convolve_last(Value x, Value weight, Value bias, const Ints& strides, const Ints& pad,
                    const Ints& dilations, int64_t groups);
Value convolve_transposed_last(Value x, Value weight, Value bias, const Ints& strides, const Ints& pad,
                               const Ints& dilations, int64_t groups);

}  // namespace coreml_ep::cpu
