// The activation that ONNX Runtime's optimisers fuse into a convolution or a product, and name in an
// attribute.
#pragma once

#include "onnx/node.h"

namespace coreml_ep::onnx {

using FusedActivation = std::function<Value(Value)>;

FusedActivation named_activation(Node& node, const std::vector<float>& parameters);
FusedActivation activation_of_convolution(Node& node);  // whose parameters are in activation_params

}  // namespace coreml_ep::onnx
