#include "onnx/routine.h"

#include <algorithm>
#include <map>
#include <unordered_map>

#include "mil/memory_limit.h"
#include "onnx/claim.h"

namespace coreml_ep::onnx {
namespace {

// Compressed weights are not folded as they are added, so a needed value may still stand as ops on constants.
// One that is too large to keep stays as it is.
Value evaluate(Value wanted) {
  if (wanted.constant()) return wanted;
  std::map<int, const mil::Op*> ops;  // by first output, so producers come first
  for (Values pending{wanted}; !pending.empty();) {
    const mil::Op* op = pending.back() ? pending.back().producer() : nullptr;
    pending.pop_back();
    if (!op || !ops.emplace(op->output().id(), op).second) continue;
    for (const Value input : op->inputs) pending.push_back(input);
  }
  Builder side(wanted.builder().context(), nullptr, {.expand_weights = true});
  std::map<int, Value> folded;
  const auto known = [&](Value value) {
    if (!value) return value;
    if (value.constant()) return side.constant(value.type(), value.constant());
    return folded[value.id()];
  };
  for (const auto& [id, op] : ops) {
    Values inputs;
    for (const Value input : op->inputs) {
      inputs.push_back(known(input));
      if (input && !inputs.back()) return wanted;
    }
    const Values results = mil::emit_like(*op, inputs);
    for (size_t i = 0; i < results.size(); ++i) {
      if (results[i].constant()) folded[op->output(i).id()] = results[i];
    }
  }
  if (!known(wanted)) return wanted;
  return wanted.builder().constant(wanted.type(), known(wanted).constant());
}

Use use_of_input(Need need, Use of_outputs) {
  if (need == Need::shape) return Use::shape;
  if (need == Need::value) return Use::value;
  return must_be_constant(of_outputs) ? Use::source : of_outputs;
}

}  // namespace

Need need_for(Use use) {
  if (must_be_constant(use)) return Need::value;
  return use == Use::data ? Need::data : Need::shape;
}

Routine::Routine(const Graph& graph, std::span<const GraphNode> nodes, std::span<const int> parameters,
                 std::span<const int> results)
    : parameter_count_(parameters.size()) {
  std::unordered_map<int, int> slot_of;
  const auto define = [&](int index) {
    if (index < 0) return -1;
    slots_.push_back({dtype_of_onnx(graph.values[index].onnx_type)});
    return slot_of[index] = static_cast<int>(slots_.size()) - 1;
  };
  const auto find = [&](int index) {
    if (index < 0) return -1;
    if (const auto known = slot_of.find(index); known != slot_of.end()) return known->second;
    const GraphValue& value = graph.values[index];
    if (!value.is_constant) throw Refusal("nothing computes " + value.name);
    const int slot = define(index);
    slots_[slot].constant_shape = value.shape;
    slots_[slot].data = value.data;
    slots_[slot].is_foldable = true;
    return slot;
  };

  std::ranges::for_each(parameters, define);
  calls_.reserve(nodes.size());
  for (const GraphNode& node : nodes) {
    Claim claim(graph, node);
    std::string label = mil::text(node.name, " (", node.op_type, ")");
    if (!claim.emit) throw Refusal(mil::text(label, " cannot be taken: ", claim.refusal));
    if (cpu_only_.empty() && !claim.cpu_only.empty())
      cpu_only_ = mil::text(label, " cannot be taken: ", claim.cpu_only);
    Call& call = calls_.emplace_back(Call{std::move(label), node.number, std::move(claim.emit),
                                          std::move(claim.needs), claim.random, !claim.cpu_only.empty()});
    for (const int input : node.inputs) call.reads.push_back(find(input));
    for (const int input : node.implicit_inputs) call.reads.push_back(find(input));
    bool folds = !call.random;
    for (size_t i = 0; i < call.reads.size(); ++i)
      folds =
          folds && (call.reads[i] < 0 || call.needs[i] != Need::data || slots_[call.reads[i]].is_foldable);
    for (const int output : node.outputs) {
      call.outputs.push_back(define(output));
      if (output >= 0) slots_.back().is_foldable = folds;
    }
  }
  for (const int result : results) results_.push_back(find(result));
}

Demand Routine::demand(std::vector<Use> results) const {
  Demand demand{.results = std::move(results)};
  std::vector<Use> uses(slots_.size());
  const auto want = [&](int slot, Use use) {
    if (slot >= 0) uses[slot] = std::max(uses[slot], use);
  };
  for (size_t i = 0; i < results_.size(); ++i) want(results_[i], demand.results[i]);
  for (int n = static_cast<int>(calls_.size()) - 1; n >= 0; --n) {
    const Call& call = calls_[n];
    Use most = Use::none;
    for (const int output : call.outputs) most = std::max(most, output < 0 ? Use::none : uses[output]);
    if (most == Use::none) continue;
    demand.nodes.push_back(n);
    demand.draws_noise |= call.random;
    demand.evaluates_noise |= call.random && must_be_constant(most);
    for (size_t i = 0; i < call.reads.size(); ++i) want(call.reads[i], use_of_input(call.needs[i], most));
  }
  std::ranges::reverse(demand.nodes);
  uses.resize(parameter_count_);
  demand.parameters = std::move(uses);
  return demand;
}

Value Routine::read(Builder& b, int slot, std::vector<Value>& values) const {
  if (slot < 0) return {};
  const auto& [dtype, constant_shape, data, is_foldable] = slots_[slot];
  if (values[slot] || !constant_shape) return values[slot];
  const mil::Type type{dtype.value_or(kOpaque), *constant_shape};
  const auto zeros = [size = type.bytes()](std::byte* out) { std::fill_n(out, size, std::byte{0}); };
  return values[slot] = data ? b.constant(type, data) : b.generated(type, mil::Key("opaque"), zeros);
}

void Routine::emit(Builder& b, const Call& call, std::vector<Value>& values) const {
  mil::SmallVector<Value, 16> operands;
  for (size_t i = 0; i < call.reads.size(); ++i) {
    Value operand = read(b, call.reads[i], values);
    const bool is_needed = operand && call.needs[i] == Need::value;
    // Core ML gets a node that it cannot run only because that folds.
    if (is_needed || (operand && call.cpu_only && slots_[call.reads[i]].is_foldable))
      operand = evaluate(operand);
    if (is_needed && !operand.constant()) fail("a value that decides its shape is too large to evaluate");
    operands.push_back(operand);
  }
  b.set_node(call.number);
  const Outputs results = call.emit(b, {operands});
  for (size_t i = 0; i < call.outputs.size(); ++i) {
    const int output = call.outputs[i];
    if (output < 0) continue;
    if (i >= results.size() || !results[i]) fail("its output ", i, " was not computed");
    // ONNX Runtime allocates by the declared type, so another one would overrun its memory.
    if (const auto declared = slots_[output].dtype; declared && results[i].dtype() != *declared) {
      fail("its output ", i, " came out as ", results[i].dtype(), ", but the model says ", *declared);
    }
    if (results[i].constant()) mil::check_constant_fits(results[i].type());
    values[output] = results[i];
  }
}

Values Routine::emit(Builder& b, const Demand& demand, std::span<const Value> arguments) const {
  std::vector<Value> values(slots_.size());
  std::ranges::copy(arguments, values.begin());
  for (const int n : demand.nodes) {
    try {
      emit(b, calls_[n], values);
    } catch (const std::runtime_error& error) {
      fail(calls_[n].label, ": ", error.what());
    }
  }
  Values results;
  for (size_t i = 0; i < results_.size(); ++i) {
    const Use use = demand.results[i];
    const Value result = use == Use::none ? Value() : read(b, results_[i], values);
    results.push_back(must_be_constant(use) ? evaluate(result) : result);
  }
  return results;
}

}  // namespace coreml_ep::onnx
