// LSTM, GRU and RNN. Each direction runs forward, over a reversed input if need be. A plain LSTM becomes
// MIL's lstm; the other forms are written out step by step, after one product for all steps' inputs.
#include "mil/ops/recurrent.h"

#include <cctype>

#include "builders/choice.h"
#include "builders/window.h"
#include "mil/ops/elementwise.h"
#include "mil/ops/linear.h"
#include "mil/ops/tensor.h"

namespace coreml_ep::builders {
namespace {

struct Activation {
  std::string_view name;
  int parameters;  // how many of alpha and beta it takes
  Value (*function)(Value x, double alpha, double beta);
  double alpha = 1, beta = 0;
};

constexpr Activation kActivations[] = {
    {"affine", 2, [](Value x, double a, double b) { return x * a + b; }},
    {"elu", 1, [](Value x, double a, double) { return mil::elu(x, a); }},
    {"hardsigmoid", 2, [](Value x, double a, double b) { return mil::sigmoid_hard(x, a, b); }, 0.2, 0.5},
    {"leakyrelu", 1, [](Value x, double a, double) { return mil::leaky_relu(x, a); }, 0.01},
    {"relu", 0, [](Value x, double, double) { return mil::relu(x); }},
    {"scaledtanh", 2, [](Value x, double a, double b) { return mil::tanh(x * b) * a; }, 1, 1},
    {"sigmoid", 0, [](Value x, double, double) { return mil::sigmoid(x); }},
    {"softplus", 0, [](Value x, double, double) { return mil::softplus(x); }},
    {"softsign", 0, [](Value x, double, double) { return x / (mil::abs(x) + 1); }},
    {"tanh", 0, [](Value x, double, double) { return mil::tanh(x); }},
    {"thresholdedrelu", 1,
     [](Value x, double a, double) {
       return mil::select(mil::greater(x, mil::like(x, a)), x, mil::like(x, 0));
     }},
};

// Those of all directions in turn. Each takes the next alpha and beta only if it has a use for them.
std::vector<Activation> read_activations(Node& node, const std::vector<std::string>& usual,
                                         size_t directions) {
  auto names = node.find<std::vector<std::string>>("activations").value_or(std::vector<std::string>());
  for (size_t i = 0, count = names.empty() ? directions : 0; i < count; ++i) {
    names.insert(names.end(), usual.begin(), usual.end());
  }
  if (names.size() < usual.size() * directions) node.refuse("it lists too few activations");
  const auto alphas = node.find<std::vector<float>>("activation_alpha").value_or(std::vector<float>());
  const auto betas = node.find<std::vector<float>>("activation_beta").value_or(std::vector<float>());
  auto alpha = alphas.begin(), beta = betas.begin();
  std::vector<Activation> activations;
  for (std::string name : names) {
    for (char& letter : name) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
    const auto* known = std::ranges::find(kActivations, name, &Activation::name);
    if (known == std::end(kActivations)) node.refuse("its activation ", name, " is unknown");
    Activation& activation = activations.emplace_back(*known);
    if (activation.parameters > 0 && alpha != alphas.end()) activation.alpha = *alpha++;
    if (activation.parameters > 1 && beta != betas.end()) activation.beta = *beta++;
  }
  return activations;
}

// Which steps of a padded batch count. Without lengths, all do.
class Lengths {
 public:
  Lengths(Builder& b, Value lengths, int64_t steps, int64_t batch) : steps_(steps), batch_(batch) {
    if (lengths && lengths.shape() != Shape{batch})
      fail("sequence_lens ", lengths.type(), " does not suit a batch of ", batch);
    if (!lengths || (lengths.constant() && lengths.ints() == Ints(batch, steps))) return;
    lengths_ = lengths;
    step_ = mil::unsqueeze(mil::arange(b, steps), 1);
    live_ = mil::unsqueeze(mil::less(step_, lengths), 2);
  }

  Value live() const { return live_; }  // [T, B, 1], or null

  Value zero_padding(Value x) const { return live_ ? mil::select(live_, x, mil::like(x, 0)) : x; }
  Value reversed(Value x) const {
    if (!live_) return mil::reverse(x, {0});
    return at_steps(x, mil::select(mil::squeeze(live_, 2), lengths_ - 1 - step_, step_));
  }
  Value last(Value x) const {
    if (!live_) return mil::squeeze(mil::slice(x, 0, steps_ - 1, steps_), 0);
    return at_steps(x, mil::maximum(lengths_ - 1, mil::like(lengths_, 0)));
  }
  // A state [B, H] with zeros for the sequences that have no steps.
  Value unless_empty(Value x) const {
    return live_ ? mil::select(mil::squeeze(mil::slice(live_, 0, 0, 1), 0), x, mil::like(x, 0)) : x;
  }

 private:
  Value at_steps(Value x, Value steps) const {
    const Value rows = steps * static_cast<double>(batch_) + mil::arange(x.builder(), batch_);
    return mil::gather(mil::reshape(x, {steps_ * batch_, x.dim(2)}), rows, 0);
  }

  int64_t steps_, batch_;
  Value lengths_, step_, live_;
};

// One direction, running forward over x [T, B, I] from the states h and c [B, H].
struct Layer {
  Value x, weight, recurrence, input_bias, recurrent_bias, peepholes, h, c, live;
  int64_t hidden;
  const Activation* activations;
  std::optional<float> clip;

  // The parts of `count` gates along an axis.
  Value gates(Value all, int64_t first, int64_t count = 1, int64_t axis = -1) const {
    return mil::slice(all, axis, first * hidden, (first + count) * hidden);
  }
  Value activate(size_t which, Value input, bool clipped = true) const {
    const Activation& a = activations[which];
    return a.function(clip && clipped ? mil::clip(input, -*clip, *clip) : input, a.alpha, a.beta);
  }
  static Value product(Value rows, Value weights) { return mil::matmul(rows, weights, false, true); }

  // Calls step(t, that step's projected input), which updates h, and returns every h.
  template <class Step>
  Value unroll(Value bias, const Step& step) {
    const Value inputs = product(x, weight) + bias;
    Values states;
    for (int64_t t = 0; t < x.dim(0); ++t) {
      step(t, mil::squeeze(mil::slice(inputs, 0, t, t + 1), 0));
      states.push_back(h);
    }
    return mil::reshape(mil::concat(states, 0), {x.dim(0), x.dim(1), hidden});
  }
};

// MIL's lstm has no lengths. A further input marks the padding, and there shuts the input gate and opens the
// forget gate, so that the cell keeps its last real value.
void hold_cell_in_padding(Layer& l) {
  constexpr double kSaturating = 1000;
  const Value marker = mil::cast(mil::logical_not(l.live), l.x.dtype());
  l.x = mil::concat({mil::select(l.live, l.x, mil::like(l.x, 0)), marker}, 2);
  Values column;
  for (double sign : {-1, 0, 1, 0})
    column.push_back(mil::full(mil::like(l.x, sign * kSaturating), {l.hidden, 1}));
  l.weight = mil::concat({l.weight, mil::concat(column, 0)}, 1);
}

// ONNX orders the gates input, output, forget, cell.
Value run_lstm(Layer& l, bool coupled) {
  const Value bias = l.input_bias + l.recurrent_bias;
  const bool plain = !coupled && !l.clip && !l.peepholes && l.activations[0].name == "sigmoid" &&
                     l.activations[1].name == "tanh" && l.activations[2].name == "tanh";
  if (plain && l.weight.constant() && l.recurrence.constant() && bias.constant() && l.x.count() > 0) {
    if (l.live) hold_cell_in_padding(l);
    const auto reordered = [&](Value w) {
      return mil::concat({l.gates(w, 0, 1, 0), l.gates(w, 2, 1, 0), l.gates(w, 1, 1, 0), l.gates(w, 3, 1, 0)},
                         0);
    };
    const Values out = mil::lstm(l.x, l.h, l.c, reordered(l.weight), reordered(l.recurrence), reordered(bias),
                                 "forward", true, "sigmoid", "tanh", "tanh");
    l.c = out[2];
    return out[0];
  }
  return l.unroll(bias, [&](int64_t t, Value input) {
    const Value sums = input + Layer::product(l.h, l.recurrence);
    const auto gate = [&](int64_t i, Value cell) {
      return l.activate(0,
                        l.peepholes ? l.gates(sums, i) + l.gates(l.peepholes, i) * cell : l.gates(sums, i));
    };
    const Value admit = gate(0, l.c);
    const Value cell = (coupled ? 1 - admit : gate(2, l.c)) * l.c + admit * l.activate(1, l.gates(sums, 3));
    l.h = gate(1, cell) * l.activate(2, cell, false);
    l.c = l.live ? mil::select(mil::squeeze(mil::slice(l.live, 0, t, t + 1), 0), cell, l.c) : cell;
  });
}

// The gates are update, reset, candidate.
Value run_gru(Layer& l, bool linear_before_reset) {
  const Value gate_weights = l.gates(l.recurrence, 0, 2, 0),
              candidate_weights = l.gates(l.recurrence, 2, 1, 0);
  const Value candidate_bias = l.gates(l.recurrent_bias, 2);
  const Value bias = l.input_bias + pad_last_axes(l.gates(l.recurrent_bias, 0, 2), {0, l.hidden});
  return l.unroll(bias, [&](int64_t, Value input) {
    const Value both = l.activate(0, l.gates(input, 0, 2) + Layer::product(l.h, gate_weights));
    const Value update = l.gates(both, 0), reset = l.gates(both, 1);
    const Value memory =
        Layer::product(linear_before_reset ? l.h : reset * l.h, candidate_weights) + candidate_bias;
    const Value candidate =
        l.activate(1, l.gates(input, 2) + (linear_before_reset ? reset * memory : memory));
    l.h = candidate + update * (l.h - candidate);
  });
}

Value run_rnn(Layer& l, bool) {
  return l.unroll(l.input_bias + l.recurrent_bias, [&](int64_t, Value input) {
    l.h = l.activate(0, input + Layer::product(l.h, l.recurrence));
  });
}

struct Cell {
  int64_t gates;
  std::vector<std::string> activations;
  Value (*run)(Layer& layer, bool variant);
  bool variant = false;
};

Emitter recurrent(Node& node, const Cell& cell) {
  enum class Direction : uint8_t { forward, reverse, both };
  const auto direction = choice<Direction>(node, "direction", {"forward", "reverse", "bidirectional"});
  const int64_t directions = direction == Direction::both ? 2 : 1;
  const std::vector<Activation> activations = read_activations(node, cell.activations, directions);
  const std::optional<float> clip = node.find<float>("clip");
  if (clip && !(*clip > 0)) node.refuse("its clip is not positive");
  const std::optional<int64_t> hidden_size = node.find<int64_t>("hidden_size");
  const bool batch_first = node.flag("layout");
  return [=](Builder& b, Inputs in) -> Outputs {
    if (in[0].rank() != 3) fail("the input ", in[0].type(), " does not have rank 3");
    const auto swapped = [&](Value v) { return v && batch_first ? mil::move_axis(v, 0, 1) : v; };
    const Value x = swapped(in[0]);
    const int64_t steps = x.dim(0), batch = x.dim(1), hidden = hidden_size.value_or(in[2].dim(-1));
    const int64_t width = mil::product(Ints{cell.gates, hidden});
    if (steps == 0) fail("the sequence is empty");
    const Lengths lengths(b, in[4], steps, batch);

    Values sequences, last_h, last_c;
    for (int64_t d = 0; d < directions; ++d) {
      // This direction's share of an input, or zeros if it is absent.
      const auto share = [&](Value all, const Shape& shape) {
        if (!all) return mil::full(mil::like(x, 0), shape);
        Shape expected = shape;
        expected.insert(0, directions);
        if (all.shape() != expected) fail("an input has the shape ", all.shape(), " instead of ", expected);
        return mil::reshape(mil::slice(all, 0, d, d + 1), shape);
      };
      const bool backward = d == 1 || direction == Direction::reverse;
      const Value biases = share(in[3], {2 * width});
      Layer layer{.x = backward ? lengths.reversed(x) : x,
                  .weight = share(in[1], {width, x.dim(2)}),
                  .recurrence = share(in[2], {width, hidden}),
                  .input_bias = mil::slice(biases, 0, 0, width),
                  .recurrent_bias = mil::slice(biases, 0, width, 2 * width),
                  .peepholes = in[7] ? share(in[7], {3 * hidden}) : Value(),
                  .h = share(swapped(in[5]), {batch, hidden}),
                  .c = share(swapped(in[6]), {batch, hidden}),
                  .live = lengths.live(),
                  .hidden = hidden,
                  .activations = &activations[d * cell.activations.size()],
                  .clip = clip};
      const Value y = lengths.zero_padding(cell.run(layer, cell.variant));
      sequences.push_back(mil::unsqueeze(backward ? lengths.reversed(y) : y, 1));
      last_h.push_back(mil::unsqueeze(lengths.last(y), 0));
      last_c.push_back(mil::unsqueeze(lengths.unless_empty(layer.c), 0));
    }
    const Value y = mil::concat(sequences, 1);
    return {batch_first ? mil::move_axis(y, 2, 0) : y, swapped(mil::concat(last_h, 0)),
            swapped(mil::concat(last_c, 0))};
  };
}

Emitter lstm(Node& node) {
  return recurrent(node, {4, {"sigmoid", "tanh", "tanh"}, run_lstm, node.flag("input_forget")});
}

Emitter gru(Node& node) {
  return recurrent(node, {3, {"sigmoid", "tanh"}, run_gru, node.flag("linear_before_reset")});
}

Emitter rnn(Node& node) { return recurrent(node, {1, {"tanh"}, run_rnn}); }

const Operators kOperators{{"GRU", gru}, {"LSTM", lstm}, {"RNN", rnn}};

}  // namespace
}  // namespace coreml_ep::builders
