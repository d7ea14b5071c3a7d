#include "onnx/ops/fused_activation.h"

#include "mil/ops/elementwise.h"

namespace coreml_ep::onnx {

FusedActivation named_activation(Node& node, const std::vector<float>& parameters) {
  const std::string name = node.text("activation", "");
  const size_t count = parameters.size();
  const float alpha = count > 0 ? parameters[0] : 0, beta = count > 1 ? parameters[1] : 0;
  if (name.empty()) return [](Value x) { return x; };
  if (name == "Relu") return [](Value x) { return mil::relu(x); };
  if (name == "Tanh") return [](Value x) { return mil::tanh(x); };
  if (name == "Sigmoid") return [](Value x) { return mil::sigmoid(x); };
  if (name == "HardSwish") return [](Value x) { return mil::hard_swish(x); };
  if (name == "LeakyRelu" && count > 0) return [=](Value x) { return mil::leaky_relu(x, alpha); };
  if (name == "Clip" && count > 1 && alpha < beta) return [=](Value x) { return mil::clip(x, alpha, beta); };
  if (name == "Clip" && count > 1)
    return [=](Value x) { return mil::minimum(mil::maximum(x, like(x, alpha)), like(x, beta)); };
  if (name == "HardSigmoid" && count > 1) return [=](Value x) { return mil::sigmoid_hard(x, alpha, beta); };
  node.refuse("its activation ", name, " with ", count, " parameters is not supported");
}

FusedActivation activation_of_convolution(Node& node) {
  return named_activation(node,
                          node.find<std::vector<float>>("activation_params").value_or(std::vector<float>()));
}

}  // namespace coreml_ep::onnx
