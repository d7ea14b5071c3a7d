// A convolution, fully connected layer or pool in XNNPACK's terms, read from an op of the CPU back end.
// A transposed convolution arrives as the plain one that the channels_last pass made of it.
#pragma once

#include <cmath>

#include "cpu/ops/window.h"

namespace coreml_ep::xnnpack {

// The input is [images, height.in, width.in, groups * inputs]. A fully connected layer's rows are its width.
struct Layer {
  enum class Kind : uint8_t { convolution, fully_connected, max_pool, average_pool };

  Kind kind;
  mil::DType dtype;  // of the input, the weight and the result
  int64_t images = 1;
  cpu::WindowAxis height, width;
  int64_t groups = 1, inputs = 1, outputs = 1;  // channels in each group

  // Seen in the shape `stored`, the weight becomes [groups, outputs, taps, inputs] by swapping its last axes.
  mil::ConstantRef weight;
  mil::AxisSplit stored{};
  mil::ConstantRef bias;  // fp32 or int32, or null
  float low = -INFINITY, high = INFINITY;
  bool leaves_epilogue = false;  // the op's epilogue does more than XNNPACK can, and follows it

  // For 8 bits: result = output_zero + scale * (bias + the sum of (x - input_zero) * (weight - weight_zero)).
  std::vector<float> scales;  // one, or one for each output channel
  int32_t input_zero = 0, weight_zero = 0, output_zero = 0;

  int64_t input_channels() const { return groups * inputs; }
  int64_t output_channels() const { return groups * outputs; }
  int64_t taps() const { return height.kernel * width.kernel; }
  int64_t pixels() const { return images * height.out * width.out; }
};

// Nothing if XNNPACK cannot run the op.
std::optional<Layer> layer_of(const mil::Op& op);

// A part of a layer that one thread computes: some images, lines or output channels.
struct Piece {
  int64_t images;
  cpu::WindowAxis height, width;
  int64_t first_channel, channels;    // of the output
  int64_t first_input, first_output;  // pixels
};

// At most `count` pieces that make up the layer.
std::vector<Piece> pieces_of(const Layer& layer, int64_t count);

}  // namespace coreml_ep::xnnpack
