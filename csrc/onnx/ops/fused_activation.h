// The activation that ONNX Runtime's optimisers fuse into a convolution or a product, and name in an
// attribute.
#pragma once

#include "onnx/node.h"

namespace coreml_ep::onnx {

using FusedActivation = std::function<Value(Value)>;

FusedActivation activation_of_convolution(Node& node);  // whose parameters are in activation_params
FusedActivation activation_of_product(Node& node);      // whose parameters are activation_alpha and the like

}  // namespace coreml_ep::onnx
