#include "onnx/fp16_nodes.h"

#include <cmath>

#include "mil/ops/elementwise.h"

namespace coreml_ep::onnx {
namespace {

bool has_steps_beyond_fp16(const GraphNode& node) {
  const bool is_product = node.op_type.ends_with("Gemm") || node.op_type == "FusedMatMul";
  for (const auto& [name, attribute] : node.attributes) {
    const auto* factor = std::get_if<float>(&attribute);
    if (factor && (name == "alpha" || name == "beta" || name == "gamma")) {
      const float size = std::abs(*factor);
      if (size > 65504 || (size > 0 && size < 0x1p-14F)) return true;  // outside fp16's normal range
      if (is_product && name == "alpha" && size > 1) return true;  // it would amplify a product's underflow
    }
    // Such a pool is a sum of slices.
    if (const auto* dilations = std::get_if<Ints>(&attribute); dilations && name == "dilations") {
      if (node.op_type == "AveragePool" && mil::product(*dilations) > 1) return true;
    }
  }
  return node.op_type == "ReduceSumSquare" || (node.op_type == "Einsum" && node.inputs.size() > 2);
}

}  // namespace

Emitter with_enough_range(const GraphNode& node, Emitter emitter) {
  if (!has_steps_beyond_fp16(node)) return emitter;
  return [emitter = std::move(emitter)](Builder& b, Inputs in) -> Outputs {
    if (in[0].dtype() != DType::fp16) return emitter(b, in);
    Values operands = in.values;
    for (Value& x : operands) {
      if (x && x.dtype() == DType::fp16) x = mil::cast(x, DType::fp32);
    }
    Outputs results = emitter(b, {operands});
    results[0] = mil::cast(results[0], DType::fp16);
    return results;
  };
}

}  // namespace coreml_ep::onnx
