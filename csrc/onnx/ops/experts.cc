// Mixtures of experts: each token goes to the k feed-forward layers that its router scores highest.
#include "mil/ops/experts.h"

#include <cmath>

#include "mil/ops/reduction.h"
#include "mil/ops/tensor.h"
#include "onnx/choice.h"
#include "onnx/ops/expert_formats.h"
#include "onnx/ops/packed_bits.h"

namespace coreml_ep::onnx {
namespace {

using mil::ExpertActivation;

struct Mixture {
  int64_t k;
  bool normalize;  // the chosen experts' shares sum to 1
  ExpertActivation activation;
  float alpha, beta, limit;
  bool round_x = false;
};

struct Layer {
  Value weight, scale, offset, bias;
};

Mixture read_mixture(Node& node) {
  auto activation =
      choice<ExpertActivation>(node, "activation_type", {"relu", "gelu", "silu", "identity", "swiglu"});
  const int64_t fusion = node.integer("swiglu_fusion", 0);
  if (activation == ExpertActivation::swiglu_interleaved && fusion != 1) {
    if (fusion != 2) node.refuse("its SwiGLU is not fused");
    activation = ExpertActivation::swiglu_halves;
  }
  node.ignore("use_sparse_mixer");  // ONNX Runtime's CPU kernels route as usual
  if (node.flag("swiglu_limit_after_activation")) node.refuse("it clamps after the activation");
  return {.k = node.integer("k", 1),
          .normalize = node.flag("normalize_routing_weights"),
          .activation = activation,
          .alpha = node.real("activation_alpha", 1),
          .beta = node.real("activation_beta", 0),
          .limit = node.real("swiglu_limit", INFINITY)};
}

int64_t stacked_rows(Value weight, Value scores) {
  if (weight.rank() != 3 || scores.rank() != 2 || weight.dim(0) != scores.dim(1))
    fail("the weights ", weight.shape(), " do not fit the router's scores ", scores.shape());
  return weight.dim(0) * weight.dim(1);
}

Value as_vector(Value bias) { return bias ? mil::reshape(bias, {bias.count()}) : bias; }

// Of equal scores topk takes the earlier expert.
Value choose(Value scores, int64_t k, bool later_wins) {
  if (k < 1 || k > scores.dim(1)) fail("cannot choose k = ", k, " of ", scores.dim(1), " experts");
  if (!later_wins) return mil::topk(scores, k, 1, /*ascending=*/false)[1];
  const Value from_end = mil::topk(mil::reverse(scores, {1}), k, 1, /*ascending=*/false)[1];
  return static_cast<double>(scores.dim(1) - 1) - from_end;
}

Value softmax_shares(Value scores, Value chosen, bool normalize) {
  return normalize ? mil::softmax(mil::gather_along_axis(scores, chosen, 1), 1)
                   : mil::gather_along_axis(mil::softmax(scores, 1), chosen, 1);
}

Value mix(const Mixture& m, Value x, Value chosen, Value shares, const Layer& up, const Layer& down,
          int64_t count) {
  if (x.rank() < 1 || x.count() != chosen.dim(0) * x.dim(-1))
    fail("the router has ", chosen.dim(0), " rows, which do not fit the input ", x.shape());
  const Value results =
      mil::experts(mil::reshape(x, {chosen.dim(0), x.dim(-1)}), chosen, up.weight, up.scale, up.offset,
                   up.bias, down.weight, down.scale, down.offset, down.bias, count,
                   static_cast<int64_t>(m.activation), m.alpha, m.beta, m.limit, m.round_x);
  return mil::reshape(mil::reduce_sum(results * unsqueeze(shares, 2), {1}, /*keep_dims=*/false), x.shape());
}

Emitter moe(Node& node) {
  const Mixture m = read_mixture(node);
  if (node.has_input(6) || node.has_input(7)) node.refuse("its experts have a third layer");
  return [=](Builder&, Inputs in) {
    const Value scores = in[1];
    // Older models declare a matrix's two sizes the other way round, for the same order of elements.
    const auto layer = [&](size_t i, int64_t hidden_axis) {
      Shape shape{stacked_rows(in[i], scores), in[i].dim(2)};
      if (in[i].dim(hidden_axis) != in[0].dim(-1)) shape = {in[i].dim(0) * in[i].dim(2), in[i].dim(1)};
      return Layer{.weight = mil::reshape(in[i], shape), .bias = as_vector(in[i + 1])};
    };
    const Layer up = layer(2, /*hidden_axis=*/2), down = layer(4, /*hidden_axis=*/1);
    const Value chosen = choose(scores, m.k, /*later_wins=*/true);
    return mix(m, in[0], chosen, softmax_shares(scores, chosen, m.normalize), up, down, scores.dim(1));
  };
}

// ONNX Runtime has one kernel for plain integers, and another, which routes differently, for all the rest.
enum class Format : uint8_t { plain, three_bits, gpu_tiles, fp4 };

struct Coding {
  Format format;
  int64_t bits;
};

Coding read_coding(Node& node, std::string_view bits_attribute) {
  const int64_t bits = node.integer(bits_attribute, node.integer("expert_weight_bits", 4));
  const bool prepacked = node.integer("weights_prepacked", -1) > 0;
  const std::string type = node.text("quant_type", "int");
  if ((type == "fp4" || type == "nvfp4") && prepacked && bits == 4) return {Format::fp4, bits};
  if (type != "int") node.refuse("its ", type, " weights have a layout that only a GPU reads");
  if (bits != 2 && bits != 3 && bits != 4 && bits != 8) node.refuse("its weights have ", bits, " bits");
  if (!prepacked) return {bits == 3 ? Format::three_bits : Format::plain, bits};
  if (bits != 2 && bits != 4) node.refuse("its weights are packed for another provider");
  return {Format::gpu_tiles, bits};
}

// The inputs of one layer of QMoE. Each has the experts along its first axis.
struct CodedLayer {
  Value packed, scale, bias, points, global_scale;

  std::array<Value*, 5> parts() { return {&packed, &scale, &bias, &points, &global_scale}; }
};

// Scales are [experts, N, blocks], or [experts, N] for one block. Zero points are packed along their last
// axis.
Layer decode(const CodedLayer& given, Coding coding) {
  const Value packed = given.packed;
  // Prepacked weights may be declared as [experts, K, N / 2], so the scales tell N.
  const int64_t rows = given.scale.rank() < 2 ? 0 : mil::product(given.scale.shape().first(2));
  const int64_t blocks = given.scale.rank() == 3 ? given.scale.dim(2) : 1;
  const Shape shape{rows, packed.count() * 8 / coding.bits / std::max<int64_t>(rows, 1)};
  if (rows < 1 || blocks < 1 || given.scale.count() != rows * blocks || shape[1] % blocks != 0)
    fail("the scales ", given.scale.shape(), " do not fit the weights ", packed.shape());

  const Value data = coding.format == Format::fp4          ? unpack_fp4_as_halves(packed, shape)
                     : coding.format == Format::three_bits ? unpack_three_bits(packed, shape)
                     : coding.format == Format::gpu_tiles  ? unpack_gpu_tiles(packed, coding.bits, shape)
                                                           : unpack(packed, coding.bits, shape);
  const Value points = zero_points(coding.format == Format::plain ? given.points : Value(), data,
                                   coding.format == Format::fp4 ? 8 : coding.bits, given.scale.shape());
  Value scale = given.scale;
  if (coding.format == Format::fp4) {
    scale = mil::cast(scale, DType::fp32) * 0.5;
    if (given.global_scale) scale = scale * along_axis(given.global_scale, 0, scale.rank());
  }
  return {data, mil::reshape(scale, {rows, blocks}), mil::reshape(points, {rows, blocks}),
          as_vector(given.bias)};
}

Layer dequantized(const Layer& layer) {
  const Shape by_block{layer.scale.dim(0), layer.scale.dim(1), layer.weight.dim(1) / layer.scale.dim(1)};
  const auto real = [&](Value x) { return mil::cast(x, layer.scale.dtype()); };
  const Value steps = mil::reshape(real(layer.weight), by_block) - unsqueeze(real(layer.offset), 2);
  return {.weight = mil::reshape(steps * unsqueeze(layer.scale, 2), layer.weight.shape()),
          .bias = layer.bias};
}

Value quantized_shares(Value scores, Value weights, Value chosen, bool normalize, Format format) {
  // The kernel for plain integers normalises scores always, and it alone normalises separate weights.
  const bool plain = format == Format::plain;
  if (!weights) return softmax_shares(scores, chosen, normalize || plain);
  const Value shares = mil::gather_along_axis(weights, chosen, 1);
  if (!normalize || !plain) return shares;
  const Value sum = mil::reduce_sum(shares, {1}, /*keep_dims=*/true), zero = like(sum, 0);
  return mil::select(mil::equal(sum, zero), zero, shares / sum);
}

Value mix_quantized(const Mixture& m, Value x, Value chosen, Value shares, std::array<CodedLayer, 2> layers,
                    const std::array<Coding, 2>& codings) {
  int64_t count = layers[0].packed.dim(0);
  std::vector<Value*> parts;
  for (CodedLayer& layer : layers)
    std::ranges::copy_if(layer.parts(), std::back_inserter(parts), [](Value* part) { return bool(*part); });
  for (const Value* part : parts) {
    if (part->rank() < 1 || part->dim(0) != count) fail(part->type(), " does not stack ", count, " experts");
  }
  const bool constant = std::ranges::all_of(parts, [](Value* part) { return bool(part->constant()); });
  // Other weights are dequantised in every run, so a few tokens first pick out the experts that they need.
  if (!constant && chosen.count() < count) {
    count = chosen.count();
    for (Value* part : parts) *part = mil::gather(*part, mil::reshape(chosen, {count}), 0);
    chosen = mil::reshape(arange(x.builder(), count), chosen.shape());
  }
  const auto layer = [&](size_t i) {
    Layer result = decode(layers[i], codings[i]);
    result.scale = mil::cast(result.scale, x.dtype());
    return constant ? result : dequantized(result);
  };
  return mix(m, x, chosen, shares, layer(0), layer(1), count);
}

Emitter quantized_moe(Node& node) {
  constexpr size_t kUp = 2, kDown = 5, kThird = 8, kZeroPoints = 11, kRouterWeights = 14, kGlobalScales = 15;
  Mixture m = read_mixture(node);
  const std::array codings{read_coding(node, "fc1_expert_weight_bits"),
                           read_coding(node, "fc2_expert_weight_bits")};
  const Format format = codings[0].format;
  m.round_x = node.integer("accuracy_level", 0) == 4 && format == Format::plain;
  node.ignore("block_size");  // the scales tell it
  node.ignore("fc3_expert_weight_bits");
  if (node.has_input(kThird)) node.refuse("its experts have a third layer");
  if (!node.has_input(kUp + 1) || !node.has_input(kDown + 1)) node.refuse("it has no scales");
  for (size_t i = 0; i < codings.size(); ++i) {
    if (codings[i].format != Format::plain && node.has_input(kZeroPoints + i))
      node.refuse("it has zero points for weights whose format has none");
  }
  return [=](Builder&, Inputs in) {
    const auto layer = [&](size_t first, size_t i) {
      stacked_rows(in[first], in[1]);
      return CodedLayer{in[first], in[first + 1], in[first + 2], in[kZeroPoints + i], in[kGlobalScales + i]};
    };
    const std::array layers{layer(kUp, 0), layer(kDown, 1)};
    const Value chosen = choose(in[1], m.k, /*later_wins=*/format == Format::plain);
    if (chosen.count() == 0 && in[0].count() == 0) return in[0];
    const Value shares = quantized_shares(in[1], in[kRouterWeights], chosen, m.normalize, format);
    return mix_quantized(m, in[0], chosen, shares, layers, codings);
  };
}

const Operators kOperators{
    {"com.microsoft.MoE", moe},
    {"com.microsoft.QMoE", quantized_moe},
};

}  // namespace
}  // namespace coreml_ep::onnx
