#include "padding/matching.h"

#include <set>

#include "mil/ops/convolution.h"
#include "mil/ops/elementwise.h"
#include "mil/ops/tensor.h"

namespace coreml_ep::padding {
namespace {

using mil::Op;
using mil::Value;

bool pads_with_constant(const Op& op) { return op.is(mil::pad) && op.text("mode") == "constant"; }

bool selects(const Op& op) {
  if (op.is(mil::gather)) return op[1].constant() && op[1].rank() == 1;
  return op.is(mil::slice_by_index) || op.is(mil::pad) || op.is(mil::tile) || op.is(mil::reverse) ||
         op.is(mil::upsample_nearest_neighbor);
}

Selection selection_behind(Value value) {
  Selection found{value};
  for (const Op* op = value.producer(); op && selects(*op); op = found.source.producer()) {
    if (pads_with_constant(*op)) {
      if (found.fill) break;
      found.fill = op->param("constant_val").real;
    }
    found.ops.push_back(op);
    found.source = (*op)[0];
  }
  std::ranges::reverse(found.ops);
  return found;
}

Value before_reshape(Value value) { return value.from(mil::reshape) ? (*value.producer())[0] : value; }

std::string describe(Value value) {
  if (value.producer()) return mil::text(value.producer()->def->name, " ", value.shape());
  return mil::text(value.constant() ? "a constant " : "an input ", value.shape());
}

size_t output_index(Value value) {
  return std::ranges::find(value.producer()->outputs, value) - value.producer()->outputs.begin();
}

class Matcher {
 public:
  Matcher(const mil::Program& exact, const mil::Program& largest) : exact_(exact) {
    for (size_t i = 0; i < exact.inputs.size(); ++i)
      first_visit({exact.inputs[i].value, largest.inputs[i].value});
  }

  // Depth first, without recursion: a chain of ops may be longer than a stack is deep.
  void add(Pair<Value> output) {
    struct Pending {
      Match match;
      size_t next_operand = 0;
    };
    std::vector<Pending> stack;
    const auto enter = [&](Pair<Value> values, int reader) {
      if (auto found = step_to(values, reader)) stack.push_back({std::move(*found)});
    };
    enter(output, -1);
    while (!stack.empty()) {
      Pending& top = stack.back();
      if (top.next_operand < top.match.operands.size()) {
        enter(top.match.operands[top.next_operand++], top.match.node);
      } else {
        matches.push_back(std::move(top.match));
        stack.pop_back();
      }
    }
  }

  std::vector<Match> matches;

 private:
  bool first_visit(Pair<Value> values) {
    return seen_.emplace(values.exact.id(), values.largest.id()).second;
  }

  [[noreturn]] void refuse(Pair<Value> values, int node) const {
    const auto name = [](Value value) { return value ? describe(value) : "nothing"; };
    throw Refusal(mil::text(exact_.node_name(node), ": its form depends on the size (", name(values.exact),
                            " against ", name(values.largest), ")"));
  }

  // Nothing if the pair needs no step, or has one already.
  std::optional<Match> step_to(Pair<Value> values, int reader) {
    const auto [exact, largest] = values;
    if (!exact && !largest) return std::nullopt;
    if (!exact || !largest || exact.dtype() != largest.dtype() || exact.rank() != largest.rank())
      refuse(values, reader);
    const Op *exact_op = exact.producer(), *largest_op = largest.producer();
    // The largest program names the node, so that all sizes of a class agree.
    const int node = largest_op ? largest_op->node : exact_op ? exact_op->node : reader;
    for (int64_t axis = 0; axis < exact.rank(); ++axis) {
      if (exact.dim(axis) > largest.dim(axis) || (exact.count() == 0) != (largest.count() == 0))
        refuse(values, node);
    }
    if (exact.constant() && largest.constant()) return std::nullopt;
    if (exact.constant() || largest.constant()) refuse(values, node);

    if ((exact_op && selects(*exact_op)) || (largest_op && selects(*largest_op))) {
      if (!first_visit(values)) return std::nullopt;
      const Pair<Selection> both{selection_behind(exact), selection_behind(largest)};
      return Match{Match::Kind::selection, values, {{both.exact.source, both.largest.source}}, both, node};
    }
    if (exact.from(mil::reshape) || largest.from(mil::reshape)) {
      if (!first_visit(values)) return std::nullopt;
      return Match{
          Match::Kind::reshape, values, {{before_reshape(exact), before_reshape(largest)}}, {}, node};
    }
    if (!exact_op && !largest_op && seen_.contains({exact.id(), largest.id()})) return std::nullopt;
    if (!exact_op || !largest_op || exact_op->def != largest_op->def ||
        exact_op->inputs.size() != largest_op->inputs.size() ||
        output_index(exact) != output_index(largest)) {
      refuse(values, node);
    }
    Match step{Match::Kind::op, {exact_op->output(), largest_op->output()}, {}, {}, node};
    if (!first_visit(step.result)) return std::nullopt;
    for (size_t i = 0; i < exact_op->inputs.size(); ++i)
      step.operands.push_back({(*exact_op)[i], (*largest_op)[i]});
    return step;
  }

  const mil::Program& exact_;
  std::set<std::pair<int, int>> seen_;
};

}  // namespace

std::vector<Match> match(const mil::Program& exact, const mil::Program& largest) {
  if (exact.inputs.size() != largest.inputs.size())
    throw Refusal("the number of random tensors depends on the size");
  Matcher matcher(exact, largest);
  for (size_t i = 0; i < exact.outputs.size(); ++i) {
    if (!is_given(exact.outputs[i].value)) matcher.add({exact.outputs[i].value, largest.outputs[i].value});
  }
  return std::move(matcher.matches);
}

}  // namespace coreml_ep::padding
