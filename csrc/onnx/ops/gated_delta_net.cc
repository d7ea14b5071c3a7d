// GatedDeltaNet: linear attention with its gates and norms fused, also over packed sequences.
// Its operands start with the axes [batch, sequence], or with one axis of all tokens.
#include <cmath>

#include "mil/ops/linear_attention.h"
#include "mil/ops/reduction.h"
#include "mil/ops/tensor.h"
#include "mil/ops/wide.h"
#include "onnx/choice.h"
#include "onnx/ops/attention.h"
#include "onnx/ops/linear_attention.h"
#include "onnx/ops/operand_shapes.h"
#include "onnx/ops/packed_sequences.h"
#include "onnx/vocabulary.h"

namespace coreml_ep::onnx {
namespace {

class GatedDeltaNet {
 public:
  explicit GatedDeltaNet(Node& node)
      : rule_(node),
        gate_(choice<Gate>(node, "gate_activation", {"none", "softplus|qwen", "sigmoid|kda"})),
        lower_bound_(node.real("gate_lower_bound", -5)),
        squashes_beta_(choice<bool>(node, "beta_activation", {"none", "sigmoid"})),
        normalises_(node.flag("qk_l2_norm")),
        capacity_(state_update_capacity(node, kCaptureCount)) {
    if (node.has_input(kKey) != node.has_input(kValue)) node.refuse("it has only one of key and value");
  }

  Outputs operator()(Builder& b, Inputs in) const {
    const Tokens tokens(in);
    auto [query, key, value] = in[kKey] ? separate_heads(in, tokens) : packed_heads(in, tokens);
    if (normalises_) {
      query = unit_length(query);
      key = unit_length(key);
    }
    const int64_t heads = value.dim(2), size = key.dim(3);
    const Value decay = rule_.gated ? log_decay(in, tokens, heads, size) : Value();
    Value beta = rule_.delta ? tokens.batched(in[kBeta], {heads}, "beta") : Value();
    if (beta && squashes_beta_) beta = mil::sigmoid(beta);

    const Value even_offsets = arange(b, tokens.batch + 1) * static_cast<double>(tokens.length);
    const PackedSequences sequences(in[kOffsets] ? in[kOffsets] : even_offsets, tokens.count());
    // This operator's state has the value's axis before the key's.
    const auto flipped = [](Value state) { return mil::transpose(state, {0, 1, 3, 2}); };
    const Shape state_shape{sequences.count(), heads, value.dim(3), size};
    expect_shape(in[kState], state_shape, "initial_state");
    const Values out = mil::linear_attention(
        flipped(in[kState] ? in[kState] : full(like(key, 0), state_shape)), query, key, value, decay, beta,
        in[kOffsets] ? sequences.offsets() : Value(), rule_.scale(size), capacity_ > 0);
    const Value y = mil::reshape(out[1], followed_by(tokens.sizes, out[1].shape().from(2)));
    return {mil::cast(y, in[kQuery].dtype()), flipped(out[0]),
            capacity_ > 0 ? state_update(in, sequences, decay, key, out[2])
                          : full(like(key, 0), {sequences.count(), 0})};
  }

 private:
  static constexpr size_t kQuery = 0, kKey = 1, kValue = 2, kOffsets = 3, kDecay = UpdateRule::kDecay,
                          kBeta = UpdateRule::kBeta, kState = 6, kLogRate = 7, kBias = 8, kCaptureCount = 9,
                          kCaptureActive = 10;
  enum class Gate : uint8_t { none, softplus, sigmoid };

  // How the tokens make a batch. Packed sequences count as one entry.
  struct Tokens {
    explicit Tokens(Inputs in) : sizes(leading_sizes(in[kQuery], in[kKey] ? 2 : 1, "query")) {
      if (sizes.empty() || sizes.size() > (in[kOffsets] ? 1 : 2) || in[kQuery].count() == 0)
        fail("a query of shape ", in[kQuery].shape(), " is empty or has the wrong rank");
      expect_rank(in[kState], 4, "initial_state");
      if (sizes.size() == 2) {
        batch = sizes[0];
      } else if (!in[kOffsets]) {
        if (!in[kState]) fail("without cu_seqlens, initial_state must give the number of sequences");
        batch = in[kState].dim(0);
      }
      if (batch == 0 || count() % batch != 0)
        fail(count(), " tokens do not make ", batch, " equal sequences");
      length = count() / batch;
    }

    int64_t count() const { return mil::product(sizes); }

    // x, whose last axes must be `last`, as fp32 [batch, length, last...].
    Value batched(Value x, const Shape& last, const char* name) const {
      const bool fits = x.shape().size() == sizes.size() + last.size() &&
                        x.shape().from(sizes.size()) == last &&
                        mil::product(x.shape().first(sizes.size())) == count();
      if (!fits) fail(name, " must be ", followed_by(sizes, last), ", but is ", x.shape());
      return mil::reshape(mil::at_least_fp32(x), followed_by({batch, length}, last));
    }

    Shape sizes;  // of the query's token axes
    int64_t batch = 1, length = 0;
  };

  struct Heads {
    Value query, key, value;
  };

  static Heads separate_heads(Inputs in, const Tokens& tokens) {
    const Shape heads = in[kQuery].shape().from(tokens.sizes.size());
    expect_rank(in[kValue], in[kQuery].rank(), "value");
    const Shape value_heads = in[kValue].shape().from(tokens.sizes.size());
    if (value_heads[0] % heads[0] != 0)
      fail(value_heads[0], " value heads do not divide among ", heads[0], " key heads");
    return {tokens.batched(in[kQuery], heads, "query"), tokens.batched(in[kKey], heads, "key"),
            tokens.batched(in[kValue], value_heads, "value")};
  }

  // One tensor holds all three, and only the state's shape tells where they meet.
  static Heads packed_heads(Inputs in, const Tokens& tokens) {
    const Value state = in[kState];
    if (!state || state.count() == 0) fail("a packed query, key and value need an initial_state");
    const int64_t width = in[kQuery].dim(-1), size = state.dim(3), both = width - state.dim(1) * state.dim(2);
    const int64_t key_heads = both / (2 * size);
    if (both <= 0 || both % (2 * size) != 0 || state.dim(1) % key_heads != 0)
      fail("a packed query, key and value of width ", width, " do not suit a state of ", state.shape());
    const Value all = tokens.batched(in[kQuery], {width}, "query");
    return {with_heads(slice(all, 2, 0, both / 2), key_heads),
            with_heads(slice(all, 2, both / 2, both), key_heads),
            with_heads(slice(all, 2, both, width), state.dim(1))};
  }

  // x / sqrt(sum(x²) + epsilon). ONNX Runtime's epsilon depends on the gate, which tells the model's family.
  Value unit_length(Value x) const {
    const double epsilon = gate_ == Gate::sigmoid ? 1e-6 : 1e-12, size = static_cast<double>(x.dim(3));
    return mil::rms_norm(x, full(like(x, 1 / std::sqrt(size)), {x.dim(3)}), {-1}, epsilon / size);
  }

  // [batch, length, heads, 1 or size]
  Value log_decay(Inputs in, const Tokens& tokens, int64_t heads, int64_t size) const {
    const bool per_key = in[kDecay].shape().size() == tokens.sizes.size() + 2;
    const Value given = per_key ? tokens.batched(in[kDecay], {heads, size}, "decay")
                                : unsqueeze(tokens.batched(in[kDecay], {heads}, "decay"), 3);
    if (gate_ == Gate::none) return given;
    const Value bias = in[kBias];
    if (!in[kLogRate] || !bias) fail("its gate_activation needs a_log and dt_bias");
    expect_shape(in[kLogRate], {heads}, "a_log");
    if (!per_key || (bias.shape() != Shape{heads, size} && bias.shape() != Shape{heads * size}))
      expect_shape(bias, {heads}, "dt_bias");
    const Value rate = unsqueeze(mil::exp(in[kLogRate]), 1);
    const Value biased = given + mil::reshape(bias, {heads, bias.count() / heads});
    return gate_ == Gate::softplus ? mil::softplus(biased) * -rate
                                   : mil::sigmoid(biased * rate) * lower_bound_;
  }

  // For each sequence, the decay factors of its first tokens, then their keys, then their updates.
  Value state_update(Inputs in, const PackedSequences& sequences, Value decay, Value key,
                     Value updates) const {
    Value wanted = in[kCaptureCount];
    if (const Value active = in[kCaptureActive]) {
      expect_shape(active, {1}, "state_update_active");
      wanted = mil::select(mil::equal(active, like(active, 0)), like(wanted, 0), wanted);
    }
    const Value factors = decay ? mil::exp(decay) : full(like(key, 1), updates.shape().first(3));
    Values parts;
    for (const Value x : {factors, key, updates})
      parts.push_back(flatten_at(sequences.first_rows(flatten_at(x, 2), wanted, capacity_), 1));
    return mil::concat(parts, 1);
  }

  UpdateRule rule_;
  Gate gate_;
  float lower_bound_;
  bool squashes_beta_, normalises_;
  int64_t capacity_;
};

const Operators kOperators{
    {"com.microsoft.GatedDeltaNet", [](Node& node) -> Emitter { return GatedDeltaNet(node); }},
};

}  // namespace
}  // namespace coreml_ep::onnx
