// The operators that ONNX Runtime's optimiser writes for its NCHWc layout. Their nodes do not say how many
// channels make a block: the processor decides.
#pragma once

#include "onnx/graph.h"

namespace coreml_ep::onnx {

// Gives such a node this processor's block size as an attribute, so that a compiled model means the same on
// any other. Does nothing to other nodes.
void record_block_size(GraphNode& node);

}  // namespace coreml_ep::onnx
