#include "runtime/importer.h"

#include <algorithm>
#include <map>

#include "cpu/plan.h"
#include "onnx/claim.h"
#include "runtime/capacity.h"

namespace coreml_ep::runtime {

using mil::fail;
using onnx::GraphNode;
using onnx::GraphValue;
using onnx::Need;

namespace {

// Compressed weights are not folded as they are added, so a needed value may still stand as ops on constants.
mil::Value evaluate(mil::Value wanted) {
  std::map<int, const mil::Op*> ops;  // by first output, so producers come first
  for (mil::Values pending{wanted}; !pending.empty();) {
    const mil::Op* op = pending.back() ? pending.back().producer() : nullptr;
    pending.pop_back();
    if (!op || !ops.emplace(op->output().id(), op).second) continue;
    for (const mil::Value input : op->inputs) pending.push_back(input);
  }
  mil::Builder side(wanted.builder().context(), nullptr, {.expand_weights = true});
  std::map<int, mil::Value> folded;
  const auto known = [&](mil::Value value) {
    if (!value) return value;
    if (value.constant()) return side.constant(value.type(), value.constant());
    const mil::Value result = folded[value.id()];
    if (!result || !result.constant()) fail("a value that decides its shape is too large to evaluate");
    return result;
  };
  for (const auto& [id, op] : ops) {
    mil::Values inputs;
    for (const mil::Value input : op->inputs) inputs.push_back(known(input));
    const mil::Values results = mil::emit_like(*op, inputs);
    for (size_t i = 0; i < results.size(); ++i) folded[op->output(i).id()] = results[i];
  }
  return wanted.builder().constant(wanted.type(), known(wanted).constant());
}

}  // namespace

Importer::Importer(onnx::Graph graph) : graph_(std::move(graph)), context_(cpu::make_context()) {
  auto names = std::make_shared<std::vector<std::string>>();
  for (GraphNode& node : graph_.nodes) {
    onnx::Claim claim(graph_, node);
    if (!claim.emit) fail(node.name, " (", node.op_type, ") cannot be compiled: ", claim.refusal);
    emitters_.push_back(std::move(claim.emit));
    needs_.push_back(std::move(claim.needs));
    names->push_back(node.name);
    node.attributes = {};
  }
  node_names_ = std::move(names);

  std::vector<bool> needed(graph_.values.size());
  for (size_t n = graph_.nodes.size(); n-- > 0;) {
    const GraphNode& node = graph_.nodes[n];
    const bool evaluated =
        std::ranges::any_of(node.outputs, [&](int value) { return value >= 0 && needed[value]; });
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (node.inputs[i] < 0) continue;
      if (needs_[n][i] == Need::value || (evaluated && needs_[n][i] == Need::data))
        needed[node.inputs[i]] = true;
    }
  }
  for (const int input : graph_.inputs) needs_value_.push_back(needed[input]);

  for (const GraphValue& value : graph_.values) {
    if (value.is_constant) constants_.push_back(static_cast<int>(dtypes_.size()));
    dtypes_.push_back(onnx::dtype_of_onnx(value.onnx_type));
  }
}

std::optional<std::vector<Tensor>> Importer::fixed_inputs() const {
  std::vector<Tensor> inputs;
  for (const int input : graph_.inputs) {
    const auto& shape = graph_.values[input].shape;
    if (needs_value(inputs.size()) || !shape || shape->contains(-1)) return std::nullopt;
    inputs.push_back({{dtypes_[input].value_or(kOpaque), *shape}});
  }
  return inputs;
}

void Importer::emit(int n, mil::Builder& b, std::vector<mil::Value>& values) const {
  const GraphNode& node = graph_.nodes[n];
  mil::SmallVector<mil::Value, 16> operands;
  for (const int input : node.inputs) operands.push_back(input < 0 ? mil::Value() : values[input]);
  for (size_t i = 0; i < operands.size(); ++i) {
    if (needs_[n][i] == Need::value && !operands[i].constant()) operands[i] = evaluate(operands[i]);
  }
  b.set_node(n);
  const onnx::Outputs results = emitters_[n](b, {operands});
  for (size_t i = 0; i < node.outputs.size(); ++i) {
    const int output = node.outputs[i];
    if (output < 0) continue;
    if (i >= results.size() || !results[i]) fail("its output ", i, " was not computed");
    // ONNX Runtime allocates by the declared type, so another one would overrun its memory.
    if (dtypes_[output] && results[i].dtype() != *dtypes_[output]) {
      fail("its output ", i, " came out as ", results[i].dtype(), ", but the model says ", *dtypes_[output]);
    }
    if (results[i].constant()) check_constant_fits(results[i].type());
    values[output] = results[i];
  }
}

mil::Program Importer::build(std::span<const Tensor> inputs) const {
  mil::Builder b(*context_, node_names_, {.simplify = true});
  std::vector<mil::Value> values(graph_.values.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    const int input = graph_.inputs[i];
    values[input] = needs_value(i) ? b.constant(inputs[i].type, inputs[i].data)
                                   : b.input(graph_.values[input].name, inputs[i].type);
  }
  for (const int index : constants_) {
    const GraphValue& value = graph_.values[index];
    const mil::Type type{dtypes_[index].value_or(kOpaque), *value.shape};
    const auto zeros = [size = type.bytes()](std::byte* out) { std::fill_n(out, size, std::byte{0}); };
    values[index] = value.data ? b.constant(type, value.data) : b.generated(type, mil::Key("opaque"), zeros);
  }
  size_t n = 0;
  try {
    for (; n < graph_.nodes.size(); ++n) emit(static_cast<int>(n), b, values);
  } catch (const std::runtime_error& error) {
    fail(graph_.nodes[n].name, " (", graph_.nodes[n].op_type, "): ", error.what());
  }
  b.set_node(-1);
  for (const int output : graph_.outputs) b.output(graph_.values[output].name, values[output]);
  return b.finish();
}

}  // namespace coreml_ep::runtime
