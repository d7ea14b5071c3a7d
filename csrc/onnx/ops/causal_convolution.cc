// Depthwise convolutions over time that carry their last inputs from one run to the next, as the state.
#include "mil/ops/convolution.h"
#include "mil/ops/elementwise.h"
#include "mil/ops/tensor.h"
#include "onnx/choice.h"
#include "onnx/ops/attention.h"
#include "onnx/ops/operand_shapes.h"
#include "onnx/ops/packed_sequences.h"

namespace coreml_ep::onnx {
namespace {

class CausalFilter {
 public:
  explicit CausalFilter(Node& node)
      : silu_(choice<bool>(node, "activation", {"none", "silu|swish"})),
        dilation_(node.integer("dilation", 1)) {
    if (dilation_ < 1 || dilation_ > mil::kMaxElements) node.refuse("its dilation is ", dilation_);
  }

  // How many earlier inputs an output needs.
  int64_t history(Value weight, int64_t channels) const {
    if (weight.rank() != 3 || weight.dim(0) != channels || weight.dim(1) != 1 || weight.dim(2) == 0)
      fail("the weight must be [", channels, ", 1, taps], but is ", weight.shape());
    return (weight.dim(2) - 1) * dilation_;
  }

  // x [B, C, history + T] gives [B, C, T].
  Value operator()(Value x, Value weight, Value bias) const {
    const Value y = mil::conv(x, weight, bias, {1}, {0, 0}, {dilation_}, x.dim(1));
    return silu_ ? mil::silu(y) : y;
  }

 private:
  bool silu_;
  int64_t dilation_;
};

Value swap_last_axes(Value x) { return mil::transpose(x, {0, 2, 1}); }

// All attributes but the activation belong to ONNX Runtime's own operator of this name.
// With `channels_last`, the input and the state are [B, T, ...], and all further axes count as channels.
Emitter causal_conv_with_state(Node& node) {
  const CausalFilter filter(node);
  const bool channels_last = node.flag("channels_last");
  if (node.integer("ndim", 1) != 1) node.refuse("it has several spatial axes");
  if (const int64_t last = node.integer("state_channels_last", -1); last >= 0 && (last > 0) != channels_last)
    node.refuse("its state has another layout than its input");
  for (const char* name :
       {"state_window", "state_length", "state_update_capacity", "input_channel_offset", "input_channels"}) {
    if (node.flag(name)) node.refuse("it sets ", name);
  }
  return [=](Builder&, Inputs in) -> Outputs {
    const Value x = in[0];
    if (!channels_last || x.rank() < 3) expect_rank(x, 3, "the input");
    const int64_t time = channels_last ? 1 : 2;
    const int64_t channels = channels_last ? mil::product(x.shape().from(2)) : x.dim(1);
    Shape state_shape = x.shape();
    state_shape[time] = filter.history(in[1], channels);
    expect_shape(in[3], state_shape, "past_state");
    const Value joined = mil::concat({in[3] ? in[3] : full(like(x, 0), state_shape), x}, time);
    const Value state = slice(joined, time, x.dim(time), joined.dim(time));
    if (x.count() == 0) return {x, state};
    if (!channels_last) return {filter(joined, in[1], in[2]), state};
    const Value planar = swap_last_axes(mil::reshape(joined, {x.dim(0), joined.dim(1), channels}));
    return {mil::reshape(swap_last_axes(filter(planar, in[1], in[2])), x.shape()), state};
  };
}

// Each sequence's history is put before its tokens, and one convolution runs over all the rows.
// The outputs whose window spans two sequences are dropped.
Emitter varlen_causal_conv_with_state(Node& node) {
  const CausalFilter filter(node);
  const int64_t capacity = state_update_capacity(node, /*counts=*/5);
  if (node.has_input(6) || node.has_input(7))
    node.refuse("its weights change with each token, which only the CUDA provider supports");
  for (const char* name : {"delta_offset", "group_size"}) node.ignore(name);  // they describe that change
  return [=](Builder& b, Inputs in) -> Outputs {
    const Value x = in[0];
    expect_rank(x, 2, "the input");
    if (x.count() == 0) fail("the input must have tokens and channels, but is ", x.shape());
    const int64_t tokens = x.dim(0), channels = x.dim(1), history = filter.history(in[1], channels);
    const PackedSequences sequences(in[2], tokens);
    const int64_t count = sequences.count();
    expect_shape(in[4], {count, channels, history}, "initial_state");

    // A row moves down by the histories of the sequences before its own.
    const Value shift = b.integer(history, DType::int32);
    const auto history_rows = [&](Value offsets) {
      return unsqueeze(offsets + arange(b, count) * shift, 1) + arange(b, history);
    };
    const Value window_starts = arange(b, tokens) + sequences.owners() * shift;
    const Value past = mil::reshape(swap_last_axes(in[4]), {count * history, channels});
    const Value targets = mil::concat(
        {mil::reshape(history_rows(sequences.starts()), {count * history}), window_starts + shift}, 0);
    const Value rows = arange(b, targets.count());
    const Value sources = mil::scatter(full(like(rows, 0), rows.shape()), targets, rows, 0, "update");
    const Value joined = mil::gather(mil::concat({past, x}, 0), sources, 0);

    const Value y = squeeze(swap_last_axes(filter(swap_last_axes(unsqueeze(joined, 0)), in[1], in[3])), 0);
    return {mil::gather(y, window_starts, 0),
            swap_last_axes(mil::gather(joined, history_rows(sequences.ends()), 0)),
            in[5] ? sequences.first_rows(x, in[5], capacity) : full(like(x, 0), {count, 0, channels})};
  };
}

const Operators kOperators{
    {"CausalConvWithState", causal_conv_with_state},
    {"com.microsoft.CausalConvWithState", causal_conv_with_state},
    {"com.microsoft.VarlenCausalConvWithState", varlen_causal_conv_with_state},
};

}  // namespace
}  // namespace coreml_ep::onnx
