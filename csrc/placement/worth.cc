#include "placement/worth.h"

#include <algorithm>

namespace coreml_ep::placement {
namespace {

using onnx::GraphValue;

constexpr int64_t kMaxSizes = 2 * mil::kMaxRank;  // Pad has two for each axis
constexpr int64_t kMaxScales = 5;                 // Resize has one for each axis

constexpr std::string_view kRelabelling[] = {"Dropout", "Flatten", "Identity", "Reshape",
                                             "Shape",   "Size",    "Squeeze",  "Unsqueeze"};
// Parts of names, so that quantised and fused variants count too.
constexpr std::string_view kHeavy[] = {"Attention", "Conv", "DFT",    "Einsum", "GRU",
                                       "Gemm",      "LSTM", "MatMul", "RNN",    "STFT"};

bool holds_floats(const GraphValue& value) {
  const auto dtype = onnx::dtype_of_onnx(value.onnx_type);
  return !dtype || mil::is_float(*dtype);
}

bool has_at_most(const mil::Shape& shape, int64_t limit) {
  int64_t count = 1;
  for (const int64_t size : shape) {
    if (size < 0 || size > limit) return false;
    count *= size;
    if (count > limit) return false;
  }
  return true;
}

}  // namespace

bool is_shape_like(const GraphValue& value) {
  if (!value.shape) return false;
  if (!holds_floats(value)) return has_at_most(*value.shape, kMaxSizes);
  return has_at_most(*value.shape, value.shape->size() <= 1 ? kMaxScales : 1);
}

bool may_be_shape_like(const GraphValue& value) {
  return !value.shape || *value.shape == mil::Shape{-1} || has_at_most(*value.shape, kMaxSizes);
}

int work_of(const onnx::Graph& graph, const onnx::GraphNode& node) {
  if (std::ranges::find(kRelabelling, node.op_type) != std::end(kRelabelling)) return 0;
  if (std::ranges::any_of(kHeavy, [&](auto part) { return node.op_type.find(part) != std::string::npos; })) {
    return kWorthAPartition;
  }
  const auto is_tensor = [&](int value) {
    return value >= 0 && (holds_floats(graph.values[value]) || !is_shape_like(graph.values[value]));
  };
  return std::ranges::any_of(node.inputs, is_tensor) || std::ranges::any_of(node.outputs, is_tensor);
}

}  // namespace coreml_ep::placement
