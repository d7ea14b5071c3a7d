#include "onnx/ops/recurrent_layer.h"

#include "mil/ops/bounds.h"
#include "mil/ops/elementwise.h"
#include "mil/ops/linear.h"
#include "mil/ops/recurrent.h"
#include "mil/ops/tensor.h"
#include "onnx/ops/window.h"

namespace coreml_ep::onnx::recurrence {

Lengths::Lengths(Builder& b, Value lengths, int64_t steps, int64_t batch) : steps_(steps), batch_(batch) {
  if (lengths && lengths.shape() != Shape{batch})
    fail("sequence_lens ", lengths.type(), " does not suit a batch of ", batch);
  if (!lengths || (lengths.constant() && lengths.ints() == Ints(batch, steps))) return;
  lengths_ =
      mil::cast(mil::check_bounds(mil::cast(lengths, DType::int64), steps, "sequence length"), DType::int32);
  step_ = mil::unsqueeze(mil::arange(b, steps), 1);
  live_ = mil::unsqueeze(mil::less(step_, lengths_), 2);
}

Value Lengths::zero_padding(Value x) const { return live_ ? mil::select(live_, x, mil::like(x, 0)) : x; }

Value Lengths::reversed(Value x) const {
  if (!live_) return mil::reverse(x, {0});
  return at_steps(x, mil::select(mil::squeeze(live_, 2), lengths_ - 1 - step_, step_));
}

Value Lengths::last(Value x) const {
  if (!live_) return mil::squeeze(mil::slice(x, 0, steps_ - 1, steps_), 0);
  return at_steps(x, mil::maximum(lengths_ - 1, mil::like(lengths_, 0)));
}

Value Lengths::unless_empty(Value x) const {
  return live_ ? mil::select(mil::squeeze(mil::slice(live_, 0, 0, 1), 0), x, mil::like(x, 0)) : x;
}

Value Lengths::at_steps(Value x, Value steps) const {
  const Value rows = steps * static_cast<double>(batch_) + mil::arange(x.builder(), batch_);
  return mil::gather(mil::reshape(x, {steps_ * batch_, x.dim(2)}), rows, 0);
}

Layer read_layer(Inputs in, const Cell& cell, int64_t directions, int64_t hidden, bool batch_first) {
  const auto swapped = [&](Value v) { return v && batch_first ? mil::move_axis(v, 0, 1) : v; };
  const Value x = swapped(in[0]);
  const auto operand = [&](Value given, Shape shape) {
    shape.insert(0, directions);
    if (!given) return mil::full(mil::like(x, 0), shape);
    if (given.shape() != shape) fail("an input has the shape ", given.shape(), " instead of ", shape);
    return given;
  };
  const int64_t width = mil::product(Ints{cell.gates, hidden});
  Layer l{.x = x,
          .h = operand(swapped(in[5]), {x.dim(1), hidden}),
          .weight = operand(in[1], {width, x.dim(2)}),
          .recurrence = operand(in[2], {width, hidden})};
  if (cell.kind == Kind::lstm) l.c = operand(swapped(in[6]), {x.dim(1), hidden});
  if (in[7]) l.peepholes = operand(in[7], {3 * hidden});
  const Value biases = operand(in[3], {2 * width});
  const int64_t apart = cell.kind == Kind::gru ? hidden : 0, end = 2 * width - apart;
  l.bias = mil::slice(biases, 1, 0, width) + pad_last_axes(mil::slice(biases, 1, width, end), {0, apart});
  if (apart > 0) l.memory_bias = mil::slice(biases, 1, end, 2 * width);
  return l;
}

Values without_steps(const Layer& l) {
  const Value zero = mil::like(l.x, 0), state = mil::full(zero, l.h.shape());
  Shape outputs = state.shape();
  outputs.insert(0, 0);
  return {mil::full(zero, outputs), state, state};
}

Value row_at(Value x, Value step) {
  return step.constant() ? mil::squeeze(mil::slice(x, 0, step.integer(), step.integer() + 1), 0)
                         : mil::gather(x, step, 0);
}

Values next_states(const Layer& l, Value input, const Cell& cell, const RecurrentActivation* activations,
                   std::optional<float> clip) {
  const auto unclipped = [&](size_t i, Value x) { return activations[i](x); };
  const auto activate = [&](size_t i, Value x) {
    if (clip == 0) return unclipped(i, mil::full(like(x, 0), x.shape()));
    return unclipped(i, clip ? mil::clip(x, -*clip, *clip) : x);
  };
  const auto part = [hidden = l.h.dim(1)](Value all, int64_t i) {
    return mil::slice(all, -1, i * hidden, (i + 1) * hidden);
  };
  if (cell.kind == Kind::gru)
    return {mil::gru_step(input, l.h, l.recurrence, l.memory_bias, cell.variant, activate)};
  const Value sums = input + mil::matmul(l.h, l.recurrence, /*transpose_x=*/false, /*transpose_y=*/true);
  if (cell.kind == Kind::rnn) return {activate(0, sums)};
  // The gates are input, output, forget, cell.
  const auto gate = [&](int64_t i, Value c) {
    return activate(0, l.peepholes ? part(sums, i) + part(l.peepholes, i) * c : part(sums, i));
  };
  const Value admit = gate(0, l.c);
  const Value c = (cell.variant ? 1 - admit : gate(2, l.c)) * l.c + admit * activate(1, part(sums, 3));
  return {gate(1, c) * unclipped(2, c), c};
}

Values by_direction(const Layer& all, const Lengths& lengths, bool reverse,
                    const std::function<Value(Layer&, int64_t)>& forward) {
  Values sequences, last_h, last_c;
  for (int64_t d = 0; d < all.h.dim(0); ++d) {
    const auto oriented = [&](Value v) { return d == 1 || reverse ? lengths.reversed(v) : v; };
    Layer l = all.map([&](Value v) { return mil::squeeze(mil::slice(v, 0, d, d + 1), 0); });
    l.x = oriented(l.x);
    const Value y = lengths.zero_padding(forward(l, d));
    sequences.push_back(mil::unsqueeze(oriented(y), 1));
    last_h.push_back(mil::unsqueeze(lengths.last(y), 0));
    if (l.c) last_c.push_back(mil::unsqueeze(lengths.unless_empty(l.c), 0));
  }
  Values joined{mil::concat(sequences, 1), mil::concat(last_h, 0)};
  if (all.c) joined.push_back(mil::concat(last_c, 0));
  return joined;
}

}  // namespace coreml_ep::onnx::recurrence
