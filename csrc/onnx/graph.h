// A plain copy of what the provider needs of an ONNX graph, free of ONNX Runtime's types and lifetimes.
#pragma once

#include <string>
#include <variant>
#include <vector>

#include "mil/constant.h"
#include "mil/types.h"

namespace coreml_ep::onnx {

// For a value of ONNX's TensorProto.DataType: our type if we have one, and ONNX's name ("double").
std::optional<mil::DType> dtype_of_onnx(int64_t code);
std::string onnx_type_name(int64_t code);

// A sparse input stands in a graph as one value for each of these, in this order.
enum class SparsePart : uint8_t {
  extent,     // has no elements: its shape is the dense one, followed by a 0
  elements,   // [stored]
  places,     // COO's coordinates [stored, 2], or CSR's columns [stored]
  row_starts  // CSR's [rows + 1]; empty for COO
};
inline constexpr int kSparseParts = 4;

struct GraphValue {
  std::string name;
  int onnx_type = 0;  // of the elements, also in a sequence of tensors; 0 if unknown, and for other kinds
  std::optional<mil::Shape>
      shape;  // as declared, so perhaps stale; -1 is unknown; absent for an unknown rank
  bool is_constant = false;
  mil::ConstantRef data;  // of a constant; the capability check has it only up to Constant::kSmall bytes
  std::vector<std::string> size_names;  // by axis; empty where the model gives none
  bool is_sequence = false;
  std::optional<SparsePart> sparse_part;
};

struct TensorAttribute {
  int onnx_type = 0;
  mil::Shape shape;
  mil::ConstantRef data;  // null if we lack the type
};

// monostate stands for kinds that no builder reads, and for graphs, which are in GraphNode::bodies.
using Attribute = std::variant<std::monostate, int64_t, float, std::string, mil::Ints, std::vector<float>,
                               std::vector<std::string>, TensorAttribute>;

struct GraphNode;

// A graph in an attribute. Its values stand in the outermost graph's list, where each has an index of its
// own.
struct Body {
  std::string attribute;
  std::vector<GraphNode> nodes;  // producers first
  std::vector<int> inputs, outputs;
  bool is_assigned = false;  // a provider already has some of its nodes
};

struct GraphNode {
  std::string name, domain, op_type;  // the default domain is ""
  int opset = 0;                      // the version that the operator's schema dates from
  std::vector<int> inputs, outputs;   // indices into Graph::values; -1 for an absent one
  std::vector<int> implicit_inputs;   // what its bodies read from this graph
  std::vector<std::pair<std::string, Attribute>> attributes;
  std::vector<Body> bodies;
  int number = -1;  // by which a program's ops name the node
};

struct Graph {
  std::vector<GraphValue> values;
  std::vector<GraphNode> nodes;  // producers first
  std::vector<int> inputs, outputs;
};

}  // namespace coreml_ep::onnx
