// Scan. The body's inputs are the states and one row of each scanned input; its outputs states and rows.
// In opset 8 every tensor has a batch axis in front, and each entry is scanned for a length of its own.
#include "mil/ops/bounds.h"
#include "mil/ops/elementwise.h"
#include "mil/ops/tensor.h"
#include "onnx/iteration.h"

namespace coreml_ep::onnx {
namespace {

// How a scanned input is read, or a stack is written.
struct Direction {
  int64_t axis;
  bool backwards;
};

std::vector<Direction> directions(Node& node, const std::string& prefix, size_t count) {
  Ints axes = node.ints(prefix + "_axes"), backwards = node.ints(prefix + "_directions");
  if (node.opset() < 9 && prefix == "scan_input") backwards = node.ints("directions");
  for (Ints* list : {&axes, &backwards}) {
    if (list->empty()) list->resize(count);
    if (list->size() != count) node.refuse("an attribute of its ", prefix, "s has another length than they");
  }
  std::vector<Direction> result;
  for (size_t i = 0; i < count; ++i) result.push_back({axes[i], backwards[i] != 0});
  return result;
}

class Scan {
 public:
  explicit Scan(Node& node) : Scan(node, NodeBody(node, "body")) {}

  Outputs operator()(Builder& b, Inputs in) const {
    return batched_ ? scan_each_entry(b, in[0], in.values.subspan(1)) : scan(b, in.values, /*length=*/{});
  }

 private:
  Scan(Node& node, const NodeBody& body)
      : routine_(body.routine()),
        demand_(routine_->demand()),
        batched_(node.opset() < 9),
        may_roll_(may_stay_rolled(body, demand_)) {
    const size_t operands = node.input_count() - (batched_ ? 1 : 0);
    const size_t scanned = node.require<int64_t>("num_scan_inputs");
    states_ = operands - scanned;
    if (scanned == 0 || scanned > operands || body.input_count() != operands ||
        routine_->result_count() < states_) {
      node.refuse("its body does not match its inputs");
    }
    rows_ = declared_rows(node, body, states_);
    reading_ = directions(node, "scan_input", scanned);
    writing_ = directions(node, "scan_output", rows_.size());

    body.require_one_program(demand_);
    for (size_t i = 0; i < operands; ++i) {
      if (must_be_constant(demand_.parameters[i]))
        node.refuse("a size or a condition in its body is computed from the data in ",
                    body.parameter(i).name);
    }
    std::vector<Use> uses;
    body.add_implicit_uses(demand_, uses);
    declare_implicit_uses(node, uses);
  }

  Values repeat(Builder& b, const Iteration& iteration, int64_t steps) const {
    const auto results =
        may_roll_ && steps > kAlwaysUnrolled ? iteration.rolled(b, [=] { return steps; }) : std::nullopt;
    return results ? *results : iteration.unrolled(b, [=](int64_t step) { return step < steps; });
  }

  // `invariants` are the scanned inputs and then the implicit ones. Reading backwards starts at `last`.
  Values emit_step(Builder& b, Value step, Value last, Values arguments, const Values& invariants) const {
    for (size_t i = 0; i < reading_.size(); ++i)
      arguments.push_back(
          mil::gather(invariants[i], reading_[i].backwards ? last - step : step, reading_[i].axis));
    arguments.append(invariants.from(reading_.size()));
    return routine_->emit(b, demand_, arguments);
  }

  // Steps after `last` repeat that one and give rows of zeros, so the body sees neither padding nor a state
  // that it otherwise would not. The states are those that the next step gets, and then the latest.
  Values emit_bounded_step(Builder& b, Value step, Value last, const Values& states,
                           const Values& invariants) const {
    const Values next = emit_step(b, mil::minimum(step, last), last, states.first(states_), invariants);
    Values results;
    for (size_t i = 0; i < states_; ++i) {
      if (next[i].type() != states[i].type())
        fail("its body turns a state of ", states[i].type(), " into ", next[i].type());
      results.push_back(mil::select(mil::less(step, last), next[i], states[i]));
    }
    results.append(next.first(states_));
    for (const Value row : next.from(states_))
      results.push_back(mil::select(mil::less_equal(step, last), row, like(row, 0)));
    return results;
  }

  // `length` is an int64 scalar, or null for all rows.
  Values scan(Builder& b, const Values& operands, Value length) const {
    const int64_t steps = operands[states_].dim(reading_[0].axis);
    for (size_t i = 1; i < reading_.size(); ++i) {
      if (const int64_t size = operands[states_ + i].dim(reading_[i].axis); size != steps)
        fail("its scanned inputs have ", steps, " and ", size, " rows");
    }
    Iteration iteration{{}, operands.first(states_), operands.from(states_), rows_};
    if (length) {
      iteration.states.append(operands.first(states_));
      iteration.invariants.insert(0, mil::check_bounds(length - 1, steps - 1, "last row of a sequence"));
      iteration.emit = [&](Builder& to, Value step, const Values& states, const Values& invariants) {
        return emit_bounded_step(to, step, invariants[0], states, invariants.from(1));
      };
      return repeat(b, iteration, steps).from(states_);
    }
    iteration.emit = [&](Builder& to, Value step, const Values& states, const Values& invariants) {
      return emit_step(to, step, to.integer(steps - 1), states, invariants);
    };
    Values results = repeat(b, iteration, steps);
    for (size_t i = 0; i < writing_.size(); ++i) {
      Value& stack = results[states_ + i];
      stack = mil::move_axis(writing_[i].backwards ? mil::reverse(stack, {0}) : stack, 0, writing_[i].axis);
    }
    return results;
  }

  Values scan_each_entry(Builder& b, Value lengths, const Values& operands) const {
    const size_t count = states_ + reading_.size();
    const int64_t batch = operands[states_].dim(0), steps = operands[states_].dim(1);
    for (const Value x : operands.first(count)) {
      if (x.dim(0) != batch) fail("its inputs have batches of ", batch, " and ", x.dim(0));
    }
    if (lengths && lengths.count() != batch)
      fail("sequence_lens ", lengths.shape(), " does not fit a batch of ", batch);
    if (lengths && steps == 0 && batch > 0) fail("it has sequence_lens, but no rows to scan");

    const auto emit_entry = [&](Builder& to, Value entry, const Values& /*states*/, const Values& all) {
      Values own = all.from(1);
      for (size_t i = 0; i < count; ++i) own[i] = mil::gather(own[i], entry, 0);
      return scan(to, own, all[0] ? mil::gather(all[0], entry, 0) : Value());
    };
    Iteration entries{emit_entry, {}, operands, {}};
    entries.invariants.insert(0, lengths ? mil::reshape(lengths, {batch}) : lengths);
    for (const Value state : operands.first(states_))
      entries.rows.push_back({state.dtype(), state.shape().from(1)});
    for (mil::Type stack : rows_) {
      stack.shape.insert(0, steps);
      entries.rows.push_back(stack);
    }
    return repeat(b, entries, batch);
  }

  std::shared_ptr<const Routine> routine_;
  Demand demand_;
  bool batched_, may_roll_;
  size_t states_;
  std::vector<mil::Type> rows_;
  std::vector<Direction> reading_, writing_;
};

const Operators kOperators{{"Scan", [](Node& node) { return Scan(node); }}};

}  // namespace
}  // namespace coreml_ep::onnx
