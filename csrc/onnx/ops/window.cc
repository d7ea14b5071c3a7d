#include "onnx/ops/window.h"

#include "mil/ops/convolution.h"
#include "mil/ops/elementwise.h"
#include "mil/ops/tensor.h"
#include "onnx/choice.h"
#include "onnx/ops/many_axes.h"

namespace coreml_ep::onnx {
namespace {

constexpr int64_t kLargestSetting = int64_t{1} << 30;  // so that products of two cannot overflow

Ints checked(std::string_view name, const Ints& values, size_t count, int64_t least) {
  if (values.empty()) return Ints(count, least);
  if (values.size() != count) fail(name, " is ", values, ", but the input needs ", count, " values");
  for (int64_t value : values) {
    if (value < least || value > kLargestSetting) fail(name, " is ", values, ", which is out of range");
  }
  return values;
}

}  // namespace

WindowAttributes::WindowAttributes(Node& node)
    : written_{node.ints("kernel_shape"), node.ints("strides"), node.ints("pads"), node.ints("dilations")},
      auto_pad_(choice<AutoPad>(node, "auto_pad", {"NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"})) {}

Window WindowAttributes::as_written(const Shape& x, const Ints& kernel) const {
  const size_t axes = spatial_sizes(x).size();
  if (kernel.size() != axes) fail("the kernel ", kernel, " does not suit an input of shape ", x);
  if (!written_.kernel.empty() && written_.kernel != kernel) {
    fail("kernel_shape is ", written_.kernel, ", but the weight's is ", kernel);
  }
  Window window{checked("the kernel", kernel, axes, 1),
                checked("strides", written_.strides, axes, 1),
                {},
                checked("dilations", written_.dilations, axes, 1)};
  const Ints pads = checked("pads", auto_pad_ == AutoPad::none ? written_.pad : Ints(), 2 * axes, 0);
  for (size_t i = 0; i < axes; ++i) window.pad.append(Ints{pads[i], pads[axes + i]});
  return window;
}

Window WindowAttributes::over(const Shape& x, const Ints& kernel) const {
  Window window = as_written(x, kernel);
  if (!pads_to_same()) return window;
  for (size_t i = 0; i < window.axes(); ++i) {
    const int64_t size = x[2 + i], stride = window.strides[i];
    share_padding(window, i, (mil::ceil_div(size, stride) - 1) * stride + window.extent(i) - size);
  }
  return window;
}

void WindowAttributes::share_padding(Window& window, size_t axis, int64_t total) const {
  total = std::max<int64_t>(total, 0);
  window.pad[2 * axis] = auto_pad_ == AutoPad::same_upper ? total / 2 : total - total / 2;
  window.pad[2 * axis + 1] = total - window.pad[2 * axis];
}

Window ConvAttributes::window(Value x, Value weight) const {
  return over(x.shape(), spatial_sizes(weight.shape()));
}

Value ConvAttributes::convolve(Value x, Value weight, Value bias) const {
  const auto conv = [&](Value image, Value filters, const Window& w) {
    return mil::conv(image, filters, bias, w.strides, w.pad, w.dilations, groups);
  };
  return convolve_any_axes(x, weight, window(x, weight), like(x, 0), conv);
}

Shape spatial_sizes(const Shape& x) {
  if (x.size() < 3) fail("a tensor of shape ", x, " has no spatial axis");
  return x.from(2);
}

Value pad_last_axes(Value x, const Ints& spatial, double value) {
  Ints pad(2 * x.rank() - spatial.size(), 0);
  pad.append(spatial);
  return mil::pad(x, pad, "constant", value);
}

}  // namespace coreml_ep::onnx
