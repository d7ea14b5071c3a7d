// Estimates made from declared types alone: whether a value is as small as a shape, and whether a group of
// nodes does enough work to pay for a partition. A wrong guess costs time and never changes a result.
#pragma once

#include "onnx/graph.h"

namespace coreml_ep::placement {

// A scalar, or a few numbers such as sizes, pads or scales.
bool is_shape_like(const onnx::GraphValue& value);
// The same, giving an unknown rank and a vector of unknown length the benefit of the doubt.
bool may_be_shape_like(const onnx::GraphValue& value);

// In units of one simple pass over a tensor. It is 0 if ONNX Runtime would only relabel memory.
int work_of(const onnx::Graph& graph, const onnx::GraphNode& node);
inline constexpr int kWorthAPartition = 3;

}  // namespace coreml_ep::placement
