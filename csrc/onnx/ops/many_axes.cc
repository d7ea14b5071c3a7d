#include "onnx/ops/many_axes.h"

#include "mil/ops/convolution.h"
#include "mil/ops/elementwise.h"
#include "mil/ops/tensor.h"

namespace coreml_ep::onnx {
namespace {

Value merge_with_next(Value x, int64_t axis) {
  Shape shape = x.shape();
  shape[axis + 1] *= shape[axis];
  shape.erase(axis);
  return mil::reshape(x, shape);
}

// What each tap sees along the first spatial axis: [N, C · taps, positions, ...].
Value unfold_first_axis(Value x, const Window& w, int64_t positions, Value padding) {
  const auto margin = [&](int64_t size) {
    Shape shape = x.shape();
    shape[2] = size;
    return mil::full(padding, shape);
  };
  Builder& b = x.builder();
  const Value sources = unsqueeze(arange(b, w.kernel[0], DType::int64) * w.dilations[0], 1) +
                        arange(b, positions, DType::int64) * w.strides[0];
  return merge_with_next(mil::gather(mil::concat({margin(w.pad[0]), x, margin(w.pad[1])}, 2), sources, 2), 1);
}

}  // namespace

Window without_first_axis(const Window& window) {
  return {window.kernel.from(1), window.strides.from(1), window.pad.from(2), window.dilations.from(1)};
}

Value first_axis_into_batch(Value x) { return merge_with_next(move_axis(x, 2, 1), 0); }

Value first_axis_from_batch(Value x, int64_t batch, int64_t positions) {
  Shape shape{batch, positions};
  shape.append(x.shape().from(1));
  return move_axis(mil::reshape(x, shape), 1, 2);
}

Value convolve_any_axes(Value x, Value weight, const Window& w, Value padding, const Convolution& convolve) {
  if (w.axes() <= kMaxWindowAxes) return convolve(x, weight, w);
  const int64_t positions =
      mil::window_output(spatial_sizes(x.shape()), w.kernel, w.strides, w.pad, w.dilations)[0];
  const Value y = convolve_any_axes(first_axis_into_batch(unfold_first_axis(x, w, positions, padding)),
                                    merge_with_next(weight, 1), without_first_axis(w), padding, convolve);
  return first_axis_from_batch(y, x.dim(0), positions);
}

}  // namespace coreml_ep::onnx
