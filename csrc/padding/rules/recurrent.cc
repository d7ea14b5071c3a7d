// Recurrent layers. Going forward, the real steps come before the padding and never see it. So a backward
// direction runs forward over the real steps reversed, and the last state is read at the last real step.
#include "mil/ops/recurrent.h"

#include <cmath>

#include "mil/ops/elementwise.h"
#include "mil/ops/tensor.h"
#include "padding/rules.h"

namespace coreml_ep::padding {
namespace {

constexpr int kInput = 0, kHidden = 1, kCell = 2, kInputWeight = 3, kHiddenWeight = 4, kBias = 5;

// Enough for a sigmoid to give exactly 0 or 1, and small enough for fp16.
constexpr double kSaturating = 3e4;
constexpr double kMargin = 200;  // of it that the other terms of a gate must leave

// The largest sum of the magnitudes of `length` adjacent elements of a constant. NaN counts as infinite.
double largest_sum(Value weight, int64_t length) {
  return *weight.constant()->derived<double>(mil::Key("largest sum", length), [&] {
    double largest = 0, sum = 0;
    int64_t count = 0;
    for (const double x : weight.reals()) {
      sum = (count++ % length == 0 ? 0 : sum) + (std::isnan(x) ? HUGE_VAL : std::abs(x));
      largest = std::max(largest, sum);
    }
    return std::make_shared<double>(largest);
  });
}

// The cell state is not part of the sequence. To hold it through the padding, one more feature is 1 there and
// 0 at the real steps, and its weights close the input gate and open the forget gate.
void hold_cell(Site& site, const Padded& x, Values& operands) {
  const Value memory = operands[kHiddenWeight];
  if (largest_sum(memory, memory.dim(2)) + largest_sum(operands[kBias], 1) > kSaturating - kMargin)
    site.refuse("its weights are too large to hold its cell state");
  const Value weight = operands[kInputWeight], one = mil::like(weight, 1);
  const Value flags = mil::full(one, {x.value.dim(0), x.value.dim(1), 1});
  const Value is_padding = flags - site.filled({flags, x.layout, kInput}, {0}, 0);
  Values gates;  // input, output, forget, cell
  for (const double sign : {-1, 0, 1, 0})
    gates.push_back(mil::full(one * (sign * kSaturating), {weight.dim(0), weight.dim(1) / 4, 1}));
  operands[kInput] = mil::concat({site.filled(x, {0}, 0), is_padding}, 2);
  operands[kInputWeight] = mil::concat({weight, mil::concat(gates, 1)}, 2);
}

// It must stay a constant, so it cannot be masked where x has zeros for padded features.
Value input_weight(Site& site, const Padded& x) {
  if (!x.is_padded(2)) return site.fixed(kInputWeight);
  const Padded weight = site.as_is(kInputWeight);
  site.require_whole(weight, 1);
  if (!weight.value.constant() || !std::isfinite(largest_sum(weight.value, 1)))
    site.refuse("a weight of ", site.exact().def->name, " depends on the size");
  return weight.value;
}

// NaN in the last hidden state would reach every cell through the padding. The CPU back end then serves the
// run.
Value held_cell(Site& site, Value cell, Value hidden, const Layout& state) {
  const Value real = site.filled({hidden, state, kHidden}, {1}, 0);
  return cell +
         mil::cast(provided(mil::equal(real, real), site.builder().integer(0, DType::int32)), cell.dtype());
}

Results layer(Site& site) {
  const Op& op = site.exact();
  const bool is_lstm = op.is(mil::lstm_layer);
  Layout layout = site.layout_of(kInput), state = prefix_layout(op[kHidden].shape());
  const int64_t steps = layout[0].size(), directions = state[0].size();
  layout[0] = Positions(steps);
  state[1] = layout[1];
  layout[2] = Positions(layout[2].size());
  Padded x = site.arranged(kInput, layout);
  x.value = site.filled(x, {2}, 0);
  Values operands{x.value, site.arranged(kHidden, state).value};
  operands.push_back(is_lstm ? site.arranged(kCell, state).value : site.fixed(kCell));
  operands.append(Values{input_weight(site, x), site.fixed(kHiddenWeight), site.fixed(kBias)});
  const auto results = [&](const Values& out) {
    Results all{{out[0], {layout[0], state[0], state[1], state[2]}}};
    for (size_t i = 1; i < out.size(); ++i) all.push_back({out[i], state});
    return all;
  };
  if (!site.decide(Edit::rewrite, kInput, 0, x.is_padded(0))) return results(site.emit(operands));

  if (is_lstm && op.output(2).uses() > 0) hold_cell(site, x, operands);
  const auto reversed = [&](Value sequence) {
    Indices indices = Positions(sequence.dim(0)).listed();
    std::reverse(indices.begin(), indices.begin() + steps);
    return site.gathered({sequence, {}}, 0, std::move(indices), sequence.dim(0));
  };
  const Value last_step = site.hidden_integer(0, steps - 1, DType::int32);
  Values sequences, last_hidden, last_cell;
  for (int64_t d = 0; d < directions; ++d) {
    const bool backward = d == 1 || op.flag("reverse");
    Values in{backward ? reversed(operands[kInput]) : operands[kInput]};
    for (size_t i = 1; i < operands.size(); ++i) in.push_back(mil::slice(operands[i], 0, d, d + 1));
    const Values out = is_lstm ? mil::lstm_layer(in[0], in[1], in[2], in[3], in[4], in[5], /*reverse=*/false)
                               : mil::gru_layer(in[0], in[1], in[2], in[3], in[4], in[5], /*reverse=*/false,
                                                op.flag("linear_before_reset"));
    sequences.push_back(backward ? reversed(out[0]) : out[0]);
    last_hidden.push_back(mil::gather(out[0], last_step, 0));
    if (is_lstm) last_cell.push_back(out[2]);
  }
  Values out{mil::concat(sequences, 1), mil::concat(last_hidden, 0)};
  if (is_lstm) out.push_back(held_cell(site, mil::concat(last_cell, 0), out[1], state));
  return results(out);
}

const Rules kRules{{&mil::lstm_layer, layer}, {&mil::gru_layer, layer}};

}  // namespace
}  // namespace coreml_ep::padding
