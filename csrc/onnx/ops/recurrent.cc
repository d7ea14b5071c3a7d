// LSTM, GRU and RNN. An LSTM or GRU with constant weights and the usual activations is one op. Other
// layers are a loop over one step, each direction running forward, over a reversed input if need be.
#include "mil/ops/recurrent.h"

#include "mil/ops/elementwise.h"
#include "mil/ops/linear.h"
#include "mil/ops/tensor.h"
#include "onnx/choice.h"
#include "onnx/iteration.h"
#include "onnx/ops/recurrent_layer.h"

namespace coreml_ep::onnx::recurrence {
namespace {

Values run_whole(const Layer& l, const Cell& cell, bool reverse) {
  if (cell.kind == Kind::lstm) return mil::lstm_layer(l.x, l.h, l.c, l.weight, l.recurrence, l.bias, reverse);
  return mil::gru_layer(l.x, l.h, l.memory_bias, l.weight, l.recurrence, l.bias, reverse, cell.variant);
}

// MIL's lstm has no lengths. A further input marks the padding, and there shuts the input gate and opens the
// forget gate, so that the cell keeps its last real value.
void hold_cell_in_padding(Layer& l, Value live) {
  constexpr double kSaturating = 1000;
  const Value marker = mil::cast(mil::logical_not(live), l.x.dtype());
  l.x = mil::concat({mil::select(live, l.x, mil::like(l.x, 0)), marker}, 2);
  Values column;
  for (double sign : {-1, 0, 1, 0})
    column.push_back(mil::full(mil::like(l.x, sign * kSaturating), {l.h.dim(1), 1}));
  l.weight = mil::concat({l.weight, mil::concat(column, 0)}, 1);
}

// These two run one direction forward. They give its states [T, B, H], and leave the last cell in `l`.
Value run_padded(Layer& l, const Cell& cell, Value live) {
  if (l.c) hold_cell_in_padding(l, live);
  const Values out = run_whole(l.map([](Value v) { return mil::unsqueeze(v, 0); }), cell, /*reverse=*/false);
  if (l.c) l.c = mil::squeeze(out[2], 0);
  return mil::squeeze(out[0], 1);
}

Value run_stepwise(Layer& l, const Cell& cell, Value live, const RecurrentActivation* activations,
                   std::optional<float> clip) {
  const Value inputs = mil::matmul(l.x, l.weight, /*transpose_x=*/false, /*transpose_y=*/true) + l.bias;
  Iteration steps{.states = {l.h},
                  .invariants = {inputs, l.recurrence, l.memory_bias, l.peepholes, l.c ? live : Value()},
                  .rows = {l.h.type()}};
  if (l.c) steps.states.push_back(l.c);
  steps.emit = [&](Builder&, Value step, const Values& states, const Values& fixed) {
    const Layer now{.h = states[0],
                    .c = l.c ? states[1] : Value(),
                    .recurrence = fixed[1],
                    .memory_bias = fixed[2],
                    .peepholes = fixed[3]};
    Values next = next_states(now, row_at(fixed[0], step), cell, activations, clip);
    if (fixed[4]) next[1] = mil::select(row_at(fixed[4], step), next[1], now.c);
    next.push_back(Value(next[0]));
    return next;
  };
  const int64_t count = l.x.dim(0);
  const Values out = count <= kAlwaysUnrolled || inputs.constant()
                         ? steps.unrolled(l.x.builder(), [=](int64_t step) { return step < count; })
                         : steps.rolled(l.x.builder(), [=] { return count; }).value();
  if (l.c) l.c = out[1];
  return out.back();
}

Emitter recurrent(Node& node, const Cell& cell) {
  enum class Direction : uint8_t { forward, reverse, both };
  const auto direction = choice<Direction>(node, "direction", {"forward", "reverse", "bidirectional"});
  const bool reverse = direction == Direction::reverse, batch_first = node.flag("layout");
  const size_t directions = direction == Direction::both ? 2 : 1, count = cell.activations.size();
  const std::vector<RecurrentActivation> activations = read_activations(node, cell.activations, directions);
  std::optional<float> clip = node.find<float>("clip");
  // ONNX Runtime's RNN takes a negative clip for none. Its other cells refuse one that is not positive.
  if (cell.kind == Kind::rnn && clip && !(*clip >= 0)) clip.reset();
  if (cell.kind != Kind::rnn && clip && !(*clip > 0)) node.refuse("its clip is not positive");
  const std::optional<int64_t> hidden_size = node.find<int64_t>("hidden_size");
  bool usual =
      !clip && (cell.kind == Kind::gru || (cell.kind == Kind::lstm && !cell.variant && !node.has_input(7)));
  for (size_t i = 0; i < directions * count; ++i)
    usual = usual && activations[i].name == cell.activations[i % count];

  return [=](Builder& b, Inputs in) -> Outputs {
    if (in[0].rank() != 3) fail("the input ", in[0].type(), " does not have rank 3");
    const Layer all = read_layer(in, cell, directions, hidden_size.value_or(in[2].dim(-1)), batch_first);
    const Lengths lengths(b, in[4], all.x.dim(0), all.x.dim(1));
    const Value live = lengths.live();
    const bool whole = usual && all.weight.constant() && all.recurrence.constant() && all.bias.constant() &&
                       all.x.count() > 0 && all.h.count() > 0;
    const auto forward = [&](Layer& l, int64_t d) {
      return whole ? run_padded(l, cell, live) : run_stepwise(l, cell, live, &activations[d * count], clip);
    };
    Values out = all.x.dim(0) == 0 ? without_steps(all)
                 : whole && !live  ? run_whole(all, cell, reverse)
                                   : by_direction(all, lengths, reverse, forward);
    for (size_t i = 0; batch_first && i < out.size(); ++i) out[i] = mil::move_axis(out[i], -2, 0);
    return out;
  };
}

Emitter lstm(Node& node) {
  return recurrent(node, {Kind::lstm, 4, {"sigmoid", "tanh", "tanh"}, node.flag("input_forget")});
}

Emitter gru(Node& node) {
  return recurrent(node, {Kind::gru, 3, {"sigmoid", "tanh"}, node.flag("linear_before_reset")});
}

Emitter rnn(Node& node) { return recurrent(node, {Kind::rnn, 1, {"tanh"}}); }

const Operators kOperators{{"GRU", gru}, {"LSTM", lstm}, {"RNN", rnn}};

}  // namespace
}  // namespace coreml_ep::onnx::recurrence
