#include "onnx/ops/fused_activation.h"

#include "mil/ops/elementwise.h"
#include "onnx/claim.h"

namespace coreml_ep::onnx {

FusedActivation activation_of_convolution(Node& node) {
  const auto parameters = node.find<std::vector<float>>("activation_params").value_or(std::vector<float>());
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

// The operator of that name builds it, from a node that has the attributes without their prefix.
FusedActivation activation_of_product(Node& node) {
  constexpr std::string_view kOperators[] = {
      "Celu",    "Elu",      "HardSigmoid", "LeakyRelu", "ParametricSoftplus", "Relu", "ScaledTanh", "Selu",
      "Sigmoid", "Softplus", "Softsign",    "Tanh",      "ThresholdedRelu"};
  GraphNode own{.op_type = node.text("activation", ""),
                .inputs = node.source().outputs,
                .outputs = node.source().outputs};
  for (const std::string name : {"alpha", "beta", "gamma"}) {
    if (const auto value = node.find<float>("activation_" + name)) own.attributes.emplace_back(name, *value);
  }
  if (own.op_type.empty()) return [](Value x) { return x; };
  if (std::ranges::count(kOperators, own.op_type) == 0)
    node.refuse("its activation ", own.op_type, " is not supported");
  Node view(node.graph(), own);
  return [emit = builder_of(own.op_type)(view)](Value x) { return emit(x.builder(), {Values{x}})[0]; };
}

}  // namespace coreml_ep::onnx
