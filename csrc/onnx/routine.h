// A list of nodes as emitters: a partition, or a body of control flow. It is called like a function, again
// for every new shape and every step of an unrolled loop, so names and attributes are resolved beforehand.
#pragma once

#include "onnx/node.h"

namespace coreml_ep::onnx {

// An input whose type we lack can only be there for its shape, so any type can stand in.
inline constexpr DType kOpaque = DType::uint8;

// How much is wanted of a value, from least to most.
enum class Use : uint8_t {
  none,
  shape,
  data,
  value,   // a node needs its elements while the program is built
  source,  // such a value is computed from its elements
};

inline bool must_be_constant(Use use) { return use >= Use::value; }
Need need_for(Use use);

// The part of a routine that some of its results take.
struct Demand {
  std::vector<Use> parameters, results;
  std::vector<int> nodes;  // in order
  bool draws_noise = false;
  bool evaluates_noise = false;  // a value that must be constant comes from a random node
};

class Routine {
 public:
  // Parameters and results are indices of the graph's values. Throws a Refusal that names the node.
  Routine(const Graph& graph, std::span<const GraphNode> nodes, std::span<const int> parameters,
          std::span<const int> results);

  const std::string& cpu_only() const { return cpu_only_; }  // why Core ML cannot run it; empty if it can
  size_t result_count() const { return results_.size(); }
  Demand demand(std::vector<Use> results) const;
  Demand demand() const { return demand(std::vector(result_count(), Use::data)); }

  // An argument or a result without a use may be null. Errors name the node.
  Values emit(Builder& b, const Demand& demand, std::span<const Value> arguments) const;

 private:
  // Values are numbered within the routine, the parameters first. -1 is an absent one.
  struct Call {
    std::string label;
    int number;
    Emitter emit;
    std::vector<Need> needs;
    bool random, cpu_only;
    std::vector<int> reads, outputs;
  };
  struct Slot {
    std::optional<DType> dtype;  // as declared
    std::optional<Shape> constant_shape;
    mil::ConstantRef data;
    bool is_foldable = false;  // it depends only on weights and shapes
  };

  Value read(Builder& b, int slot, std::vector<Value>& values) const;
  void emit(Builder& b, const Call& call, std::vector<Value>& values) const;

  size_t parameter_count_;
  std::string cpu_only_;
  std::vector<Slot> slots_;
  std::vector<Call> calls_;
  std::vector<int> results_;
};

}  // namespace coreml_ep::onnx
