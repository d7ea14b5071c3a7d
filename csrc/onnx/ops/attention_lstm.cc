// AttnLSTM: an LSTM that reads a memory through additive (Bahdanau) attention. Each new state is the query,
// and what it finds joins the input of the next step.
#include <cmath>

#include "mil/ops/bounds.h"
#include "mil/ops/linear.h"
#include "mil/ops/reduction.h"
#include "mil/ops/tensor.h"
#include "onnx/choice.h"
#include "onnx/iteration.h"
#include "onnx/ops/operand_shapes.h"
#include "onnx/ops/recurrent_layer.h"

namespace coreml_ep::onnx::recurrence {
namespace {

// The inputs after those of an LSTM.
enum Input : uint8_t { kQueryWeight = 8, kMemoryWeight, kScoreWeight, kMemory, kMemoryLengths, kLayerWeight };

// The attention of one direction, over a memory [B, S, M]. It has A units, and finds F values.
struct Attention {
  Value keys, memory;  // [B, S, A] and [B, S, M]
  Value query_weight;  // [H, A]
  Value score_weight;  // [A]
  Value visible;       // [B, S], or null if all of the memory is
  Value layer_weight;  // [H + M, F], or null if the context itself is what it finds

  Value find(Value h) const {
    const Value query = mil::unsqueeze(mil::dot(h, query_weight), 1);
    Value scores = mil::dot(mil::tanh(keys + query), score_weight);
    if (visible) scores = mil::select(visible, scores, mil::like(scores, -INFINITY));
    const Value context = mil::squeeze(mil::dot(mil::unsqueeze(mil::softmax(scores, 1), 1), memory), 1);
    return layer_weight ? mil::dot(mil::concat({h, context}, 1), layer_weight) : context;
  }
};

void check_shapes(Inputs in, int64_t directions, int64_t hidden) {
  const Value x = in[0], memory = in[kMemory], layer = in[kLayerWeight];
  if (x.rank() != 3 || memory.rank() != 3 || memory.dim(0) != x.dim(1) || memory.dim(1) == 0)
    fail("the memory ", memory.type(), " does not have steps for each sequence of ", x.type());
  const int64_t depth = memory.dim(2), units = in[kScoreWeight].dim(-1),
                found = layer ? layer.dim(-1) : depth;
  expect_shape(in[1], {directions, mil::product(Ints{4, hidden}), x.dim(2) + found}, "W");
  expect_shape(in[kQueryWeight], {directions, hidden, units}, "QW");
  expect_shape(in[kMemoryWeight], {directions, depth, units}, "MW");
  expect_shape(in[kScoreWeight], {directions, units}, "V");
  expect_shape(in[kMemoryLengths], {x.dim(1)}, "memory_seq_lens");
  expect_shape(in[kLayerWeight], {directions, hidden + depth, found}, "AW");
}

Value visible_steps(Value lengths, int64_t steps) {
  if (!lengths) return {};
  const Value last = mil::check_bounds(mil::cast(lengths, DType::int64) - 1, steps - 1, "last memory step");
  return mil::less_equal(mil::arange(lengths.builder(), steps, DType::int64), mil::unsqueeze(last, 1));
}

bool are_constants(const Values& values) {
  return std::ranges::all_of(values, [](Value v) { return !v || v.constant(); });
}

// Runs one direction forward. `feedback` [4H, F] is the part of W for what the attention has found.
Value run_forward(Layer& l, const Attention& attention, Value feedback, Value live, const Cell& cell,
                  const RecurrentActivation* activations, std::optional<float> clip) {
  const Value inputs = mil::matmul(l.x, l.weight, /*transpose_x=*/false, /*transpose_y=*/true) + l.bias;
  Iteration steps{.states = {l.h, l.c, mil::full(mil::like(l.x, 0), {l.h.dim(0), feedback.dim(1)})},
                  .invariants = {inputs, feedback, l.recurrence, l.peepholes, live, attention.keys,
                                 attention.memory, attention.query_weight, attention.score_weight,
                                 attention.visible, attention.layer_weight},
                  .rows = {l.h.type()}};
  steps.emit = [&](Builder&, Value step, const Values& states, const Values& fixed) -> Values {
    const Layer now{.h = states[0], .c = states[1], .recurrence = fixed[2], .peepholes = fixed[3]};
    const Attention reader{fixed[5], fixed[6], fixed[7], fixed[8], fixed[9], fixed[10]};
    const Value input = row_at(fixed[0], step) +
                        mil::matmul(states[2], fixed[1], /*transpose_x=*/false, /*transpose_y=*/true);
    const Values next = next_states(now, input, cell, activations, clip);
    const Value c = fixed[4] ? mil::select(row_at(fixed[4], step), next[1], now.c) : next[1];
    return {next[0], c, reader.find(next[0]), next[0]};
  };
  const int64_t count = l.x.dim(0);
  const Values out =
      count <= kAlwaysUnrolled || (are_constants(steps.states) && are_constants(steps.invariants))
          ? steps.unrolled(l.x.builder(), [=](int64_t step) { return step < count; })
          : steps.rolled(l.x.builder(), [=] { return count; }).value();
  l.c = out[1];
  return out.back();
}

Emitter attention_lstm(Node& node) {
  enum class Direction : uint8_t { forward, reverse, both };
  const auto direction = choice<Direction>(node, "direction", {"forward", "reverse", "bidirectional"});
  const int64_t directions = direction == Direction::both ? 2 : 1;
  const Cell cell{Kind::lstm, 4, {"sigmoid", "tanh", "tanh"}, node.flag("input_forget")};
  const std::vector<RecurrentActivation> activations = read_activations(node, cell.activations, directions);
  const std::optional<float> clip = node.find<float>("clip");
  if (clip && !(*clip > 0)) node.refuse("its clip is not positive");
  const std::optional<int64_t> hidden_size = node.find<int64_t>("hidden_size");

  return [=](Builder& b, Inputs in) -> Outputs {
    if (!in[kQueryWeight] || !in[kMemoryWeight] || !in[kScoreWeight] || !in[kMemory])
      fail("its attention needs all of QW, MW, V and M");
    const int64_t hidden = hidden_size.value_or(in[2].dim(-1)), width = in[0].dim(-1);
    check_shapes(in, directions, hidden);
    Values plain = in.values.first(kQueryWeight);
    plain[1] = mil::slice(in[1], 2, 0, width);
    const Layer all = read_layer({plain}, cell, directions, hidden, /*batch_first=*/false);
    const Lengths lengths(b, in[4], all.x.dim(0), all.x.dim(1));
    if (all.x.dim(0) == 0) return without_steps(all);

    const Value memory = in[kMemory], visible = visible_steps(in[kMemoryLengths], memory.dim(1));
    return by_direction(all, lengths, direction == Direction::reverse, [&](Layer& l, int64_t d) {
      const auto own = [&](size_t i) { return in[i] ? row_at(in[i], b.integer(d)) : Value(); };
      const Attention attention{.keys = mil::dot(memory, own(kMemoryWeight)),
                                .memory = memory,
                                .query_weight = own(kQueryWeight),
                                .score_weight = own(kScoreWeight),
                                .visible = visible,
                                .layer_weight = own(kLayerWeight)};
      const Value feedback = mil::slice(own(1), 1, width, in[1].dim(2));
      return run_forward(l, attention, feedback, lengths.live(), cell, &activations[3 * d], clip);
    });
  };
}

const Operators kOperators{{"com.microsoft.AttnLSTM", attention_lstm}};

}  // namespace
}  // namespace coreml_ep::onnx::recurrence
