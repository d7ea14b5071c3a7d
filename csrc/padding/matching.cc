#include "padding/matching.h"

#include <set>

#include "mil/ops/elementwise.h"
#include "mil/ops/reduction.h"
#include "mil/ops/tensor.h"

namespace coreml_ep::padding {
namespace {

using mil::Op;
using mil::Value;
using Kind = Match::Kind;
using Edge = Bridges::key_type;

bool comes_from(Value value, bool (*belongs)(const Op&)) {
  return value.producer() && belongs(*value.producer());
}

bool either_from(Pair<Value> values, bool (*belongs)(const Op&)) {
  return comes_from(values.exact, belongs) || comes_from(values.largest, belongs);
}

bool fits(Pair<Value> values) {
  const auto [exact, largest] = values;
  return exact && largest && exact.dtype() == largest.dtype() && exact.rank() == largest.rank() &&
         std::ranges::equal(exact.shape(), largest.shape(), std::less_equal()) &&
         (exact.count() == 0) == (largest.count() == 0) && !exact.constant() == !largest.constant();
}

Match chain_step(Kind kind, Pair<Value> values, bool (*belongs)(const Op&)) {
  const Pair<Chain> chains{chain_behind(values.exact, belongs), chain_behind(values.largest, belongs)};
  return {kind, values, {{chains.exact.source, chains.largest.source}}, chains};
}

// The step that keeps the largest program's ops, for values of which at least one was moved.
std::optional<Match> moving_step(Pair<Value> values) {
  if (either_from(values, selects)) return chain_step(Kind::selection, values, selects);
  const auto is_reshape = [](const Op& op) { return op.is(mil::reshape); };
  if (either_from(values, is_reshape)) return chain_step(Kind::reshape, values, is_reshape);
  const Op *exact = values.exact.from(mil::transpose), *largest = values.largest.from(mil::transpose);
  if (!exact || !largest || exact->ints("perm") != largest->ints("perm")) return std::nullopt;
  return Match{Kind::op, values, {{(*exact)[0], (*largest)[0]}}};
}

// The operand of an op that the exact program leaves out: a reduction of one element, or a factor of 1.
Value before_vanished(Pair<Value> values) {
  const Op *exact = values.exact.producer(), *op = values.largest.producer();
  if (!op) return {};
  const bool same_kind = exact && exact->def == op->def;
  if (op->def->infer == mil::detail::reduce_type)
    return same_kind && exact->ints("axes") == op->ints("axes") ? Value() : (*op)[0];
  if (same_kind || !(op->is(mil::mul) || op->is(mil::real_div))) return {};
  if ((*op)[1].scalar()) return (*op)[0];
  return op->is(mil::mul) && (*op)[0].scalar() ? (*op)[1] : Value();
}

bool moves_alike(Pair<Value> values) {
  while (either_from(values, moves)) {
    const std::optional<Match> step = moving_step(values);
    if (!step || !fits(step->operands[0])) return false;
    values = step->operands[0];
  }
  return !before_vanished(values);
}

Match rearrangement(Pair<Value> values) {
  Match step = chain_step(Kind::rearrangement, values, moves);
  Pair<Value>& source = step.operands[0];
  while (const Value earlier = before_vanished(source)) source.largest = chain_behind(earlier, moves).source;
  return step;
}

// A resize leaves out an axis that keeps its size, and orders the others by how they change.
bool resample_alike(const Pair<Chain>& chains) {
  return std::ranges::equal(chains.exact.ops, chains.largest.ops, [](const Op* exact, const Op* largest) {
    return exact->integer("axis") == largest->integer("axis") && (*exact)[1].dim(0) == (*largest)[1].dim(0);
  });
}

// Whether the exact program slices or pads where the largest does not.
bool only_exact_selects(const Pair<Chain>& chains) {
  const auto any = [](const Chain& chain) {
    return std::ranges::any_of(chain.ops, [](const Op* op) { return selects(*op); });
  };
  return any(chains.exact) && !any(chains.largest);
}

std::string describe(Value value) {
  if (!value) return "nothing";
  if (value.producer()) return mil::text(value.producer()->def->name, " ", value.shape());
  return mil::text(value.constant() ? "a constant " : "an input ", value.shape());
}

size_t output_index(Value value) {
  return std::ranges::find(value.producer()->outputs, value) - value.producer()->outputs.begin();
}

class Matcher {
 public:
  Matcher(const mil::Program& exact, const mil::Program& largest, Bridges& bridges)
      : exact_(exact), bridges_(bridges) {
    for (size_t i = 0; i < exact.inputs.size(); ++i)
      first_visit({exact.inputs[i].value, largest.inputs[i].value});
  }

  // Depth first, without recursion: a chain of ops may be longer than a stack is deep.
  void add_output(Pair<Value> output, int index) {
    struct Pending {
      Match match;
      int next_operand = 0;
    };
    std::vector<Pending> stack;
    const auto enter = [&](Pair<Value>& values, std::optional<Edge> edge, int reader) {
      if (auto found = step_to(values, edge, reader)) stack.push_back({std::move(*found)});
    };
    enter(output, Edge{{-1, Kind::op}, index}, /*reader=*/-1);
    matching.outputs.push_back(output);
    while (!stack.empty()) {
      auto& [top, next] = stack.back();
      if (next < std::ssize(top.operands)) {
        const Edge edge{top.place(), next};
        Pair<Value>& operand = top.operands[next++];
        // A bridge before a bridge would have the same place, without end.
        enter(operand, operand.largest == top.result.largest ? std::nullopt : std::optional(edge), top.node);
      } else {
        matching.steps.push_back(std::move(top));
        stack.pop_back();
      }
    }
  }

  Matching matching;

 private:
  bool first_visit(Pair<Value> values) {
    return seen_.emplace(values.exact.id(), values.largest.id()).second;
  }

  [[noreturn]] void refuse(Pair<Value> values, int node) const {
    throw Refusal(mil::text(exact_.node_name(node), ": its form depends on the size (",
                            describe(values.exact), " against ", describe(values.largest), ")"));
  }

  Value alias_of(Value exact) {
    Value& alias = aliases_[exact.id()];
    const int id = exact_.value_count() + exact.id();
    if (!alias) alias = Value(&matching.aliases.emplace_back(mil::Var{.type = exact.type(), .id = id}));
    return alias;
  }

  // Nothing if the pair needs no step, or has one already. `values` becomes what the reader must read.
  std::optional<Match> step_to(Pair<Value>& values, std::optional<Edge> edge, int reader) {
    const auto [exact, largest] = values;
    if (!exact && !largest) return std::nullopt;
    if (!exact || !largest) refuse(values, reader);
    const Op *exact_op = exact.producer(), *largest_op = largest.producer();
    // The largest program names the node, so that all sizes of a class agree.
    const int node = largest_op ? largest_op->node : exact_op ? exact_op->node : reader;
    if (!fits(values)) refuse(values, node);
    if (exact.constant()) return std::nullopt;

    std::optional<Match> step = chained_step(values, edge);
    if (step) {
      if (step->operands[0] == values) values.exact = step->result.exact = alias_of(exact);
    } else if (!exact_op && !largest_op && seen_.contains({exact.id(), largest.id()})) {
      return std::nullopt;
    } else if (exact_op && largest_op && exact_op->def == largest_op->def &&
               exact_op->inputs.size() == largest_op->inputs.size() &&
               output_index(exact) == output_index(largest)) {
      step = {Kind::op, {exact_op->output(), largest_op->output()}};
      for (size_t i = 0; i < exact_op->inputs.size(); ++i)
        step->operands.push_back({(*exact_op)[i], (*largest_op)[i]});
    } else {
      refuse(values, node);
    }
    step->node = node;
    return first_visit(step->result) ? step : std::nullopt;
  }

  // Nothing if both values should come from one kind of op.
  std::optional<Match> chained_step(Pair<Value> values, std::optional<Edge> edge) {
    const auto found = edge ? bridges_.find(*edge) : bridges_.end();
    const Kind bridge = found == bridges_.end() ? Kind::op : found->second;
    std::optional<Match> step;
    if (bridge == Kind::rearrangement || !moves_alike(values)) {
      step = rearrangement(values);
    } else if (bridge == Kind::selection) {
      step = chain_step(Kind::selection, values, selects);
    } else if (either_from(values, moves)) {
      step = moving_step(values);
    } else if (either_from(values, resamples)) {
      step = chain_step(Kind::resampling, values, resamples);
      if (resample_alike(step->chains)) return std::nullopt;
    }
    if (edge && step && only_exact_selects(step->chains)) bridges_[*edge] = step->kind;
    return step;
  }

  const mil::Program& exact_;
  Bridges& bridges_;
  std::set<std::pair<int, int>> seen_;
  std::map<int, Value> aliases_;
};

}  // namespace

Matching match(const mil::Program& exact, const mil::Program& largest, Bridges& bridges) {
  if (exact.inputs.size() != largest.inputs.size())
    throw Refusal("the number of random tensors depends on the size");
  Matcher matcher(exact, largest, bridges);
  for (int i = 0; i < std::ssize(exact.outputs); ++i) {
    if (!is_given(exact.outputs[i].value))
      matcher.add_output({exact.outputs[i].value, largest.outputs[i].value}, i);
  }
  return std::move(matcher.matching);
}

}  // namespace coreml_ep::padding
