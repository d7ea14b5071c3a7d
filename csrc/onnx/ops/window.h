// The attributes with which convolution and pooling slide a window over an [N, C, ...] tensor.
// They are read once, and resolved to explicit padding when shapes are known.
#pragma once

#include "onnx/node.h"

namespace coreml_ep::onnx {

// One entry per spatial axis, except `pad`, which is before and after for each axis in turn.
struct Window {
  Ints kernel, strides, pad, dilations;

  size_t axes() const { return kernel.size(); }
  int64_t extent(size_t axis) const { return (kernel[axis] - 1) * dilations[axis] + 1; }
};

// auto_pad, dilations, kernel_shape, pads and strides.
class WindowAttributes {
 public:
  enum class AutoPad : uint8_t { none, valid, same_upper, same_lower };

  explicit WindowAttributes(Node& node);

  bool pads_to_same() const { return auto_pad_ == AutoPad::same_upper || auto_pad_ == AutoPad::same_lower; }
  const Ints& kernel_shape() const { return written_.kernel; }

  // The window with defaults filled in, and no padding if that is automatic.
  Window as_written(const Shape& x, const Ints& kernel) const;
  Window over(const Shape& x, const Ints& kernel) const;
  // Sets an axis's padding to `total`. The odd element goes last only for SAME_UPPER.
  void share_padding(Window& window, size_t axis, int64_t total) const;

 private:
  Window written_;  // with `pad` in ONNX's order
  AutoPad auto_pad_;
};

// What Conv shares with its quantised and fused relatives.
struct ConvAttributes : WindowAttributes {
  explicit ConvAttributes(Node& node) : WindowAttributes(node), groups(node.integer("group", 1)) {}

  Window window(Value x, Value weight) const;
  Value convolve(Value x, Value weight, Value bias) const;

  int64_t groups;
};

Shape spatial_sizes(const Shape& x);  // fails unless there is a spatial axis
// `spatial` is padding of the last axes; the others get none.
Value pad_last_axes(Value x, const Ints& spatial, double value = 0);

}  // namespace coreml_ep::onnx
