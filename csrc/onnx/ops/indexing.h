// What other builders share with GatherElements.
#pragma once

#include "onnx/node.h"

namespace coreml_ep::onnx {

// The leading part of x that the indices of GatherElements or ScatterElements span off their axis.
Value corner(Value x, Value indices, int64_t axis);

}  // namespace coreml_ep::onnx
