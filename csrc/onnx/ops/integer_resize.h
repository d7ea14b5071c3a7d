// Linear resizing of integers. The result is truncated, so the last bit of a weighted sum can decide an
// integer. The sums therefore have the terms, the order and the precision of ONNX Runtime's.
#pragma once

#include "onnx/node.h"

namespace coreml_ep::onnx {

struct ResizedAxis {
  int64_t axis;
  std::vector<float> sources;  // where each output element lies in the input
};

// `axes` has the innermost first. With `fixed_point`, which is for two axes of bytes, weights have 10 bits.
Value resize_integers(Value x, std::span<const ResizedAxis> axes, bool fixed_point);

}  // namespace coreml_ep::onnx
