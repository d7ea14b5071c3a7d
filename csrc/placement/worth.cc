#include "placement/worth.h"

#include <algorithm>

#include "onnx/bodies.h"
#include "onnx/shape_like.h"

namespace coreml_ep::placement {
namespace {

using onnx::GraphNode;

constexpr std::string_view kRelabelling[] = {"Dropout",      "Flatten",  "Identity", "MemcpyFromHost",
                                             "MemcpyToHost", "Reshape",  "Shape",    "Size",
                                             "Squeeze",      "Unsqueeze"};
// Parts of names, so that quantised and fused variants count too.
constexpr std::string_view kHeavy[] = {"Attention", "Conv", "DFT",    "Einsum", "GRU",
                                       "Gemm",      "LSTM", "MatMul", "RNN",    "STFT"};

bool has_heavy_name(const GraphNode& node) {
  return std::ranges::any_of(kHeavy, [&](auto part) { return node.op_type.find(part) != std::string::npos; });
}

}  // namespace

bool is_heavy(const GraphNode& node) {
  bool heavy = has_heavy_name(node);
  onnx::for_each_nested(node,
                        [&](const GraphNode& inner, const GraphNode&) { heavy |= has_heavy_name(inner); });
  return heavy;
}

bool pays_for_new_plans(const GraphNode& node) {
  return is_heavy(node) || (!node.bodies.empty() && node.op_type != "If");
}

int work_of(const onnx::Graph& graph, const GraphNode& node) {
  if (std::ranges::find(kRelabelling, node.op_type) != std::end(kRelabelling)) return 0;
  if (has_heavy_name(node)) return kWorthAPartition;
  if (!node.bodies.empty()) {
    int work = 0;
    for (const onnx::Body& body : node.bodies) {
      for (const GraphNode& inner : body.nodes)
        work = std::min(work + work_of(graph, inner), kWorthAPartition);
    }
    const bool repeats = node.op_type != "If";
    return repeats && work > 0 ? kWorthAPartition : work;
  }
  const auto is_tensor = [&](int value) {
    return value >= 0 && (holds_floats(graph.values[value]) || !is_shape_like(graph.values[value]));
  };
  return std::ranges::any_of(node.inputs, is_tensor) || std::ranges::any_of(node.outputs, is_tensor);
}

}  // namespace coreml_ep::placement
