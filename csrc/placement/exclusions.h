// What the provider leaves to ONNX Runtime by design, whatever builders exist, and why.
#pragma once

#include "onnx/graph.h"

namespace coreml_ep::placement {

// Each new shape costs time for every node. In a larger graph that exceeds what the provider saves.
inline constexpr size_t kMaxNodes = 250'000;

// The reason completes "<node> stays with ONNX Runtime: ".
std::optional<std::string> never_taken(const onnx::Graph& graph, const onnx::GraphNode& node);

}  // namespace coreml_ep::placement
