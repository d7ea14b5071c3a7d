// Making one program from another, op by op.
#include "mil/builder.h"
#include "mil/ops/elementwise.h"

namespace coreml_ep::mil {

Values emit_like(const Op& op, std::span<const Value> inputs) {
  return emit({op.def, inputs, std::span<const Param>(op.params)});
}

Values emit_in_fp32(const Op& op, std::span<const Value> inputs) {
  Values wide;
  for (const Value v : inputs) wide.push_back(v && v.dtype() == DType::fp16 ? cast(v, DType::fp32) : v);
  return emit_like(op, wide);
}

Values expand_like(const Op& op, std::span<const Value> inputs) {
  Values operands = inputs;
  Op moved = op;
  moved.inputs = operands;
  // The operands may have other types than before, and an expansion may ask for those of the outputs.
  OutputTypes types;
  op.def->infer(moved, types);
  std::array<Var, std::tuple_size_v<decltype(types.types)>> vars;
  Values outputs;
  for (size_t i = 0; i < types.size; ++i) {
    vars[i].type = types.types[i];
    vars[i].builder = &operands[0].builder();
    outputs.push_back(Value(&vars[i]));
  }
  moved.outputs = outputs;
  return op.def->expand(moved);
}

Program rewrite(const Program& program, Context& context, const Rewrite& how) {
  Builder b(context, program.node_names, how.options);
  std::vector<Value> replacements(program.value_count());
  const auto replacement = [&](Value old) {
    if (!old) return old;
    Value& known = replacements[old.id()];
    if (!known && old.constant()) known = b.constant(old.type(), old.constant());
    return known;
  };

  for (const Port& port : program.inputs) {
    Value& value = replacements[port.value.id()];
    if (how.input) {
      value = how.input(b, port);
    } else {
      value = port.noise ? b.noise(port.value.shape(), *port.noise) : b.input(port.name, port.value.type());
    }
  }
  for (const Op* op : program.ops) {
    b.set_node(op->node);
    Values inputs;
    for (const Value input : op->inputs) inputs.push_back(replacement(input));
    try {
      Values outputs = how.op ? how.op(*op, inputs) : Values();
      if (outputs.empty())
        outputs = b.add({op->def, std::span<const Value>(inputs), std::span<const Param>(op->params)});
      for (size_t i = 0; i < outputs.size(); ++i) replacements[op->output(i).id()] = outputs[i];
    } catch (const Error& error) {
      if (program.node_name(op->node).empty()) throw;
      fail(program.node_name(op->node), ": ", error.what());
    }
  }
  for (const Port& port : program.outputs) {
    b.set_node(port.value.producer() ? port.value.producer()->node : -1);
    const Value value = replacement(port.value);
    b.output(port.name, how.output ? how.output(port, value) : value);
  }
  if (how.finally) how.finally(b);
  Program result = b.finish();
  for (size_t i = 0; i < program.inputs.size(); ++i) result.inputs.at(i).noise = program.inputs[i].noise;
  return result;
}

}  // namespace coreml_ep::mil
