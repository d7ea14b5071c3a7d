// Antialiased resizing of integers. ONNX Runtime rounds after each axis, and for bytes it also rounds the
// weights, so these have its precision and its order of operations.
#pragma once

#include "onnx/ops/integer_resize.h"

namespace coreml_ep::onnx {

struct AntialiasFilter {
  std::function<float(float distance)> weight;
  float reach;           // the distance from which the weight is 0
  bool exclude_outside;  // otherwise the edge stands for what lies beyond it
};

// `scale` is the output's size over the input's.
Value antialias_integers(Value x, const ResizedAxis& resized, float scale, const AntialiasFilter& filter);

}  // namespace coreml_ep::onnx
