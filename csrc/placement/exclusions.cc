#include "placement/exclusions.h"

#include "mil/error.h"

namespace coreml_ep::placement {
namespace {

constexpr std::string_view kControlFlow[] = {"If", "Loop", "Scan"};
constexpr std::string_view kSizedByData[] = {"Compress", "NonMaxSuppression", "NonZero", "Unique"};

bool is_one_of(const onnx::GraphNode& node, std::span<const std::string_view> op_types) {
  return node.domain.empty() && std::ranges::find(op_types, node.op_type) != op_types.end();
}

const onnx::GraphValue* beyond_max_rank(const onnx::Graph& graph, const std::vector<int>& values) {
  for (const int index : values) {
    if (index < 0) continue;
    const onnx::GraphValue& value = graph.values[index];
    if (value.shape && value.shape->size() > mil::kMaxRank) return &value;
  }
  return nullptr;
}

}  // namespace

std::optional<std::string> never_taken(const onnx::Graph& graph, const onnx::GraphNode& node) {
  if (graph.nodes.size() > kMaxNodes)
    return mil::text("its graph is above the limit of ", kMaxNodes, " nodes");
  if (is_one_of(node, kControlFlow)) return "it is control flow, whose bodies are offered one by one";
  if (is_one_of(node, kSizedByData)) return "the size of its output depends on the data";
  for (const auto* values : {&node.inputs, &node.outputs}) {
    if (const onnx::GraphValue* value = beyond_max_rank(graph, *values))
      return mil::text("the rank of ", value->name, " is above the limit of ", mil::kMaxRank);
  }
  return std::nullopt;
}

}  // namespace coreml_ep::placement
