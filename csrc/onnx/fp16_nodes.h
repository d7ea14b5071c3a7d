// An fp16 node promises one rounding, of its result. Where its builder takes several steps, a number between
// them may leave fp16's range although the result does not, and nothing shows an underflow.
#pragma once

#include "onnx/node.h"

namespace coreml_ep::onnx {

// `emitter`, made to compute in fp32 if `node` is such a node.
Emitter with_enough_range(const GraphNode& node, Emitter emitter);

}  // namespace coreml_ep::onnx
