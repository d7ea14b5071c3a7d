#include "mil/ops/loop.h"

#include <unordered_map>

#include "mil/ops/elementwise.h"
#include "mil/ops/tensor.h"

namespace coreml_ep::mil {
namespace {

// Core ML compiles an unrolled loop op by op, so the time to load it grows with every step.
constexpr int64_t kMaxUnrolledOps = 20'000;
constexpr size_t kAlignment = 64;

// A large constant equals no other, so two loops are never taken for one.
const Type kHolderType{DType::uint8, {Constant::kSmall + 1}};

std::shared_ptr<const LoopBody> attach(Constant& holder, std::shared_ptr<const LoopBody> body) {
  return holder.derived<LoopBody>(Key("loop body"), [&] { return body; });
}

// Saturates, since a loop may be endless.
int64_t unrolled_size(const LoopBody& body) {
  int64_t size = 1;
  for (const Op* op : body.program.ops) size += op->is(loop) ? unrolled_size(*body_of(*op)) : 1;
  return std::min(body.steps, kMaxUnrolledOps + 1) * std::min(size, kMaxUnrolledOps + 1);
}

bool can_unroll(const Op* op) { return op->is(loop) && unrolled_size(*body_of(*op)) <= kMaxUnrolledOps; }

Values emit_step(Builder& b, const Program& body, const Values& arguments) {
  std::vector<Value> values(body.value_count());
  const auto copy_of = [&](Value v) {
    if (!v) return v;
    return v.constant() ? b.constant(v.type(), v.constant()) : values[v.id()];
  };
  for (size_t i = 0; i < arguments.size(); ++i) values[body.inputs[i].value.id()] = arguments[i];
  for (const Op* op : body.ops) {
    Values inputs;
    for (const Value input : op->inputs) inputs.push_back(copy_of(input));
    if (op->node >= 0) b.set_node(op->node);  // otherwise it is the loop's own
    const Values outputs = emit_like(*op, inputs);
    for (size_t i = 0; i < outputs.size(); ++i) values[op->output(i).id()] = outputs[i];
  }
  Values results;
  for (const Port& port : body.outputs) results.push_back(copy_of(port.value));
  return results;
}

Values emit_steps(Builder& b, const LoopBody& body, Values arguments) {
  std::vector<Values> rows(body.program.outputs.size() - body.state_count);
  for (int64_t step = 0; step < body.steps; ++step) {
    arguments[0] = b.integer(step);
    const Values results = emit_step(b, body.program, arguments);
    std::copy_n(results.begin(), body.state_count, arguments.begin() + 1);
    for (size_t i = 0; i < rows.size(); ++i) rows[i].push_back(unsqueeze(results[body.state_count + i], 0));
  }
  Values results = arguments.from(1).first(body.state_count);
  for (const Values& stack : rows) results.push_back(concat(stack, 0));
  return results;
}

}  // namespace

Type LoopBody::result_type(size_t index) const {
  Type type = program.outputs[index].value.type();
  if (index >= state_count) type.shape.insert(0, steps);
  return type;
}

size_t LoopBody::result_offset(size_t index) const {
  size_t offset = 0;
  for (size_t i = 0; i < index; ++i) {
    const int64_t row = program.outputs[i].value.count();
    if (i >= state_count && row > 0 && steps > kMaxElements / row)
      fail("the results of ", steps, " steps are above the limit of ", kMaxElements, " elements");
    offset += round_up(result_type(i).bytes(), kAlignment);
  }
  return offset;
}

std::shared_ptr<const LoopBody> body_of(const Op& loop) { return attach(*loop[0].constant(), nullptr); }

Values repeat(Builder& b, LoopBody body, const Values& operands) {
  // An operand whose shape alone matters would keep a loop over constants from folding.
  Values inputs = operands.first(body.state_count);
  std::vector<Port>& ports = body.program.inputs;
  for (const Value operand : operands.from(body.state_count)) {
    const auto port = ports.begin() + 1 + std::ssize(inputs);
    if (port->value.uses() > 0) {
      inputs.push_back(operand);
    } else {
      ports.erase(port);
    }
  }
  const std::vector<std::byte> zeros(kHolderType.bytes());
  const ConstantRef holder = Constant::copy_of(zeros.data(), zeros.size());
  const auto held = attach(*holder, std::make_shared<LoopBody>(std::move(body)));
  inputs.insert(0, b.constant(kHolderType, holder));
  const Value bytes = loop(inputs);
  Values results;
  for (size_t i = 0; i < held->program.outputs.size(); ++i) {
    const Type type = held->result_type(i);
    results.push_back(loop_result(bytes, i, held->result_offset(i), type.dtype, type.shape));
  }
  return results;
}

Program unroll_loops(Program program, Context& context) {
  while (std::ranges::any_of(program.ops, can_unroll)) {  // once for each level of nesting
    std::unordered_map<const Op*, Values> unrolled;
    const auto unroll = [&](const Op& op, std::span<const Value> inputs) -> Values {
      if (can_unroll(&op)) unrolled[&op] = emit_steps(inputs[0].builder(), *body_of(op), inputs);
      if (unrolled.contains(&op)) return {inputs[0]};  // a stand-in that nothing reads
      const auto found = op.is(loop_result) ? unrolled.find(op[0].producer()) : unrolled.end();
      return found == unrolled.end() ? Values() : Values{found->second[op.integer("index")]};
    };
    program = rewrite(program, context, {.op = unroll, .options = {.simplify = true}});
  }
  return program;
}

namespace detail {

void loop_type(const Op& op, OutputTypes& out) {
  const auto body = body_of(op);
  out.add(DType::uint8, {static_cast<int64_t>(body->result_offset(body->program.outputs.size()))});
}

void loop_result_type(const Op& op, OutputTypes& out) { out.add(op.dtype("dtype"), op.ints("shape")); }

// A pass that widens fp16 changes the operands, but not the body.
Value with_body_types(const Op& op) {
  const std::vector<Port>& ports = body_of(op)->program.inputs;
  Values inputs = std::span<const Value>(op.inputs);
  for (size_t i = 1; i < inputs.size(); ++i) {
    if (inputs[i].dtype() != ports[i].value.dtype()) inputs[i] = cast(inputs[i], ports[i].value.dtype());
  }
  return std::ranges::equal(inputs, op.inputs) ? Value() : loop(inputs);
}

Values refuse_loop(const Op& op) {
  fail("Core ML gets a loop unrolled, and its ", body_of(op)->steps, " steps would be more than ",
       kMaxUnrolledOps, " ops.");
}

}  // namespace detail
}  // namespace coreml_ep::mil
