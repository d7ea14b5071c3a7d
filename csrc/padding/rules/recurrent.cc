// Recurrent layers. Going forward, the real steps come before the padding and never see it. So a backward
// direction runs forward over the real steps reversed, and the last state is read at the last real step.
#include "mil/ops/recurrent.h"

#include "mil/ops/elementwise.h"
#include "mil/ops/tensor.h"
#include "padding/rules.h"

namespace coreml_ep::padding {
namespace {

constexpr int kInput = 0, kHidden = 1, kCell = 2, kInputWeight = 3;

// Enough for a sigmoid to give exactly 0 or 1, and small enough for fp16.
constexpr double kSaturating = 3e4;

// The cell state is not part of the sequence. To hold it through the padding, one more feature is 1 there and
// 0 at the real steps, and its weights close the input gate and open the forget gate.
void hold_cell(Site& site, const Padded& x, Values& operands) {
  const Value weight = operands[kInputWeight], one = mil::like(weight, 1);
  const Value flags = mil::full(one, {x.value.dim(0), x.value.dim(1), 1});
  const Value is_padding = flags - site.filled({flags, x.layout, kInput}, {0}, 0);
  Values gates;  // input, output, forget, cell
  for (const double sign : {-1, 0, 1, 0})
    gates.push_back(mil::full(one * (sign * kSaturating), {weight.dim(0), weight.dim(1) / 4, 1}));
  operands[kInput] = mil::concat({site.filled(x, {0}, 0), is_padding}, 2);
  operands[kInputWeight] = mil::concat({weight, mil::concat(gates, 1)}, 2);
}

Results layer(Site& site) {
  const Op& op = site.exact();
  const bool is_lstm = op.is(mil::lstm_layer);
  Layout layout = site.layout_of(kInput), state = prefix_layout(op[kHidden].shape());
  const int64_t steps = layout[0].size(), directions = state[0].size();
  layout[0] = Positions(steps);
  state[1] = layout[1];
  const Padded x = site.arranged(kInput, layout);
  site.require_whole(x, 2);
  Values operands{x.value, site.arranged(kHidden, state).value};
  operands.push_back(is_lstm ? site.arranged(kCell, state).value : site.fixed(kCell));
  for (size_t i = kInputWeight; i < op.inputs.size(); ++i) operands.push_back(site.fixed(i));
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
  if (is_lstm) out.push_back(mil::concat(last_cell, 0));
  return results(out);
}

const Rules kRules{{&mil::lstm_layer, layer}, {&mil::gru_layer, layer}};

}  // namespace
}  // namespace coreml_ep::padding
