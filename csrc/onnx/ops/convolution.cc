// Conv, ConvTranspose, and Col2Im, which is a transposed convolution that only moves elements.
#include "mil/ops/convolution.h"

#include "mil/ops/elementwise.h"
#include "mil/ops/tensor.h"
#include "onnx/ops/many_axes.h"

namespace coreml_ep::onnx {
namespace {

Emitter conv(Node& node) {
  return [attributes = ConvAttributes(node)](Builder&, Inputs in) {
    return attributes.convolve(in[0], in[1], in[2]);
  };
}

int64_t uncropped_size(const Window& w, size_t axis, int64_t size) {
  return (size - 1) * w.strides[axis] + w.extent(axis);
}

// Sets the window's trailing padding so that it crops a transposed convolution of `x` to `sizes`. Returns the
// zeros to add where `sizes` reach past what the window covers.
Ints crop_to(const Shape& sizes, const Shape& x, Window& w) {
  Ints beyond(2 * w.axes(), 0);
  for (size_t i = 0; i < w.axes(); ++i) {
    if (sizes[i] < 1) fail("the output would have the spatial size ", sizes);
    const int64_t rest = uncropped_size(w, i, x[2 + i]) - w.pad[2 * i] - sizes[i];
    w.pad[2 * i + 1] = std::max<int64_t>(rest, 0);
    beyond[2 * i + 1] = std::max<int64_t>(-rest, 0);
  }
  return beyond;
}

// Whether the leading padding crops all that the window covers, so that only what lies beyond it remains.
bool crops_everything(const Shape& x, const Window& w) {
  for (size_t i = 0; i < w.axes(); ++i) {
    if (w.pad[2 * i] >= uncropped_size(w, i, x[2 + i])) return true;
  }
  return false;
}

Value add_first_axis(const Shape& sizes, Value y, const Shape& x, const Window& w);

// Adds up the blocks x [N, C · taps, positions...] in an image of `sizes`.
Value col2im_to(const Shape& sizes, Value x, Window w) {
  if (w.axes() > kMaxWindowAxes) {
    const Value y = col2im_to(sizes.from(1), first_axis_into_batch(x), without_first_axis(w));
    return add_first_axis(sizes, y, x.shape(), w);
  }
  const Ints beyond = crop_to(sizes, x.shape(), w);
  if (crops_everything(x.shape(), w)) {
    Shape shape{x.dim(0), x.dim(1) / mil::product(w.kernel)};
    shape.append(sizes);
    return mil::broadcast_to(mil::like(x, 0), shape);
  }
  return pad_last_axes(mil::col2im(x, w.kernel, w.strides, w.pad, w.dilations), beyond);
}

// Completes y [N · positions, C · taps, ...], in which the blocks of `x` are added up along all axes but the
// first.
Value add_first_axis(const Shape& sizes, Value y, const Shape& x, const Window& w) {
  const int64_t rest = mil::product(sizes.from(1));
  const Value blocks = first_axis_from_batch(mil::reshape(y, {y.dim(0), y.dim(1), rest}), x[0], x[2]);
  const Window first{{w.kernel[0], 1}, {w.strides[0], 1}, {w.pad[0], w.pad[1], 0, 0}, {w.dilations[0], 1}};
  const Value image = col2im_to({sizes[0], rest}, blocks, first);
  Shape shape = image.shape().first(2);
  shape.append(sizes);
  return mil::reshape(image, shape);
}

Value plus_channel_bias(Value y, Value bias) {
  return bias ? y + mil::along_axis(mil::reshape(bias, {y.dim(1)}), 1, y.rank()) : y;
}

Value conv_transpose_to(const Shape& sizes, Value x, Value weight, Value bias, Window w, int64_t groups) {
  if (w.axes() > kMaxWindowAxes) {
    Shape filters{weight.dim(0), weight.dim(1) * weight.dim(2)};
    filters.append(weight.shape().from(3));
    const Value y = conv_transpose_to(sizes.from(1), first_axis_into_batch(x), mil::reshape(weight, filters),
                                      /*bias=*/{}, without_first_axis(w), groups);
    return plus_channel_bias(add_first_axis(sizes, y, x.shape(), w), bias);
  }
  const Ints beyond = crop_to(sizes, x.shape(), w);
  if (crops_everything(x.shape(), w)) {
    Shape shape{x.dim(0), weight.dim(1) * groups};
    shape.append(sizes);
    return mil::broadcast_to(bias ? mil::along_axis(bias, 1, x.rank()) : mil::like(x, 0), shape);
  }
  if (beyond == Ints(beyond.size(), 0)) {
    return mil::conv_transpose(x, weight, bias, w.strides, w.pad, w.dilations, groups);
  }
  const Value y =
      pad_last_axes(mil::conv_transpose(x, weight, {}, w.strides, w.pad, w.dilations, groups), beyond);
  return plus_channel_bias(y, bias);
}

// ONNX lists the padding before every axis, and then that after every axis.
Ints window_padding(const Ints& pads, size_t axes) {
  if (pads.size() != 2 * axes) fail("the pads ", pads, " are not two for each of ", axes, " spatial axes");
  if (std::ranges::min(pads) < 0 || std::ranges::max(pads) > mil::kMaxElements)
    fail("the pads ", pads, " are out of range");
  Ints padding;
  for (size_t i = 0; i < axes; ++i) padding.append(Ints{pads[i], pads[axes + i]});
  return padding;
}

// ConvTransposeWithDynamicPads has its pads as an input, before the bias.
template <bool kDynamicPads>
Emitter conv_transpose(Node& node) {
  const ConvAttributes attributes(node);
  if (kDynamicPads) node.needs_value(2);
  const Ints output_padding = node.ints("output_padding"), output_shape = node.ints("output_shape");
  return [=](Builder&, Inputs in) {
    const Value x = in[0];
    Window w = attributes.as_written(x.shape(), spatial_sizes(in[1].shape()));
    const size_t axes = w.axes();
    if (kDynamicPads && in[2]) w.pad = window_padding(in[2].ints(), axes);
    for (const Ints& given : {output_padding, output_shape}) {
      if (!given.empty() && given.size() < axes) fail(given, " has too few values for ", x.type());
    }
    Shape sizes;
    for (size_t i = 0; i < axes; ++i) {
      const int64_t whole =
          uncropped_size(w, i, x.dim(2 + i)) + (output_padding.empty() ? 0 : output_padding[i]);
      if (!output_shape.empty()) {
        // Some exporters put the batch and channels in front.
        sizes.push_back(output_shape[output_shape.size() - axes + i]);
        attributes.share_padding(w, i, whole - sizes[i]);
        continue;
      }
      if (attributes.pads_to_same()) attributes.share_padding(w, i, whole - x.dim(2 + i) * w.strides[i]);
      sizes.push_back(whole - w.pad[2 * i] - w.pad[2 * i + 1]);
    }
    return conv_transpose_to(sizes, x, in[1], in[kDynamicPads ? 3 : 2], w, attributes.groups);
  };
}

Emitter col2im(Node& node) {
  node.needs_value(1);
  node.needs_value(2);
  if (!mil::is_float(node.input_type(0))) node.refuse("Core ML convolves only floats");
  return [attributes = WindowAttributes(node)](Builder&, Inputs in) {
    const Value x = in[0];
    const Shape image = in[1].ints();
    Shape shape{x.dim(0), 1};
    shape.append(image);
    const Window w = attributes.as_written(shape, in[2].ints());
    const int64_t taps = mil::product(w.kernel);
    const Shape blocks = mil::window_output(image, w.kernel, w.strides, w.pad, w.dilations);
    if (x.rank() != 3 || x.dim(1) % taps != 0 || x.dim(2) != mil::product(blocks)) {
      fail(x.type(), " does not hold the ", blocks, " blocks of size ", w.kernel, " in an image of ", image);
    }
    Shape columns = x.shape().first(2);
    columns.append(blocks);
    return col2im_to(image, mil::reshape(x, columns), w);
  };
}

const Operators kOperators{
    {"Col2Im", col2im},
    {"Conv", conv},
    {"ConvTranspose", conv_transpose</*kDynamicPads=*/false>},
    {"com.microsoft.ConvTransposeWithDynamicPads", conv_transpose</*kDynamicPads=*/true>},
};

}  // namespace
}  // namespace coreml_ep::onnx
