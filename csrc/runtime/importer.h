// A partition's nodes as emitters, which write its program once the inputs' shapes are known.
// Every new shape runs them again, so names and attributes are all resolved beforehand.
#pragma once

#include "onnx/node.h"

namespace coreml_ep::runtime {

// An input of a run. The elements are read only where the partition needs its value.
struct Tensor {
  mil::Type type;
  const void* data = nullptr;
};

class Importer {
 public:
  // The graph's inputs and outputs are the partition's, and its constants have their data.
  explicit Importer(onnx::Graph graph);

  // Without attributes, which the emitters have captured.
  const onnx::Graph& graph() const { return graph_; }
  const std::shared_ptr<mil::Context>& context() const { return context_; }
  // Whether this input's elements decide a shape. It is then a constant of the program and not an input.
  bool needs_value(size_t input) const { return needs_value_[input]; }
  // The inputs' types, if the model fixes them all and no value is needed.
  std::optional<std::vector<Tensor>> fixed_inputs() const;

  // The program's inputs are the partition's other inputs in order, and then noise. Errors name the node.
  mil::Program build(std::span<const Tensor> inputs) const;

 private:
  void emit(int node, mil::Builder& b, std::vector<mil::Value>& values) const;

  onnx::Graph graph_;
  std::vector<onnx::Emitter> emitters_;
  std::vector<std::vector<onnx::Need>> needs_;     // by node and input
  std::vector<std::optional<mil::DType>> dtypes_;  // by value, as declared
  std::vector<int> constants_;
  std::vector<bool> needs_value_;
  mil::NodeNames node_names_;
  std::shared_ptr<mil::Context> context_;
};

// An input whose type we lack can only be there for its shape, so any type can stand in.
inline constexpr mil::DType kOpaque = mil::DType::uint8;

}  // namespace coreml_ep::runtime
