// MIL slides windows over at most three spatial axes. With more, the positions along the first axis join the
// batch and its taps join the channels, which leaves a window with one axis fewer.
#pragma once

#include "onnx/ops/window.h"

namespace coreml_ep::onnx {

inline constexpr size_t kMaxWindowAxes = 3;

Window without_first_axis(const Window& window);

// [N, C, P, ...] as [N · P, C, ...], and back.
Value first_axis_into_batch(Value x);
Value first_axis_from_batch(Value x, int64_t batch, int64_t positions);

// A convolution over any number of axes, from one over at most three. The scalar `padding` is what x is
// padded with.
using Convolution = std::function<Value(Value x, Value weight, const Window& window)>;
Value convolve_any_axes(Value x, Value weight, const Window& window, Value padding,
                        const Convolution& convolve);

}  // namespace coreml_ep::onnx
