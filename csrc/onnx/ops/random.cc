// Operators that draw random numbers. The noise is a hidden input of the program, drawn for every run.
#include <bit>

#include "mil/ops/reduction.h"
#include "mil/ops/tensor.h"
#include "onnx/vocabulary.h"

namespace coreml_ep::onnx {
namespace {

using Kind = mil::Noise::Kind;

mil::Noise noise_of(Node& node, Kind kind) {
  node.draws_noise();
  const auto seed = node.find<float>("seed");
  return {kind, seed ? std::optional<uint64_t>(std::bit_cast<uint32_t>(*seed)) : std::nullopt};
}

DType result_type(Node& node) {
  node.ignore("dtype");  // ONNX Runtime has inferred the output's type from it
  return node.output_type(0);
}

// The shape is an attribute, or that of the input.
NodeBuilder distribution(Kind kind) {
  return [=](Node& node) -> Emitter {
    node.needs_only_shape(0);
    const Shape shape = node.ints("shape");
    const float offset = node.real(kind == Kind::normal ? "mean" : "low", 0);
    const float scale = kind == Kind::normal ? node.real("scale", 1) : node.real("high", 1) - offset;
    return [=, noise = noise_of(node, kind), type = result_type(node)](Builder& b, Inputs in) {
      Value x = b.noise(in[0] ? in[0].shape() : shape, noise);
      if (scale != 1) x = x * scale;
      return mil::cast(offset == 0 ? x : x + offset, type);
    };
  };
}

Emitter bernoulli(Node& node) {
  return [noise = noise_of(node, Kind::uniform), type = result_type(node)](Builder& b, Inputs in) {
    return mil::cast(mil::less(b.noise(in[0].shape(), noise), mil::cast(in[0], DType::fp32)), type);
  };
}

// A sample is the number of classes whose cumulative probability is at most a uniform draw.
Emitter multinomial(Node& node) {
  const int64_t samples = node.integer("sample_size", 1);
  return [=, noise = noise_of(node, Kind::uniform), type = result_type(node)](Builder& b, Inputs in) {
    if (in[0].rank() != 2 || in[0].dim(1) == 0)
      fail("the logits must be [batch, classes], not ", in[0].shape());
    const int64_t classes = in[0].dim(1);
    const Value probabilities = mil::softmax(mil::cast(in[0], DType::fp32), 1);
    const Value sums = mil::cumsum(probabilities, 1, /*exclusive=*/false, /*reverse=*/false);
    const Value bounds = mil::unsqueeze(sums, 1);
    // The total is 1 only nearly.
    const Value draws =
        b.noise({in[0].dim(0), samples, 1}, noise) * mil::slice(bounds, 2, classes - 1, classes);
    const Value passed = mil::less_equal(mil::slice(bounds, 2, 0, classes - 1), draws);
    return mil::cast(mil::reduce_sum(mil::cast(passed, DType::int32), {2}, /*keep_dims=*/false), type);
  };
}

bool may_train(const Node& node) {
  if (!node.has_input(2)) return false;
  const mil::ConstantRef& mode = node.input(2).data;
  return !mode || mode->size() != 1 || *mode->small_data() != std::byte{0};
}

Emitter dropout(Node& node) {
  node.ignore("ratio");  // it is an attribute only in opsets that cannot train
  if (!node.flag("is_test", /*otherwise=*/true)) node.refuse("it trains, in an opset before 7");
  const auto seed = node.find<int64_t>("seed");
  node.needs_value(2);
  if (may_train(node)) node.draws_noise();
  const bool has_mask = node.has_output(1);
  const DType mask_type = node.opset() < 10 ? node.input_type(0) : DType::boolean;
  return [=](Builder& b, Inputs in) {
    const Value x = in[0];
    if (!in[2] || in[2].integer() == 0) {
      return Outputs{x, has_mask ? mil::full(b.scalar(mask_type, 1), x.shape()) : Value()};
    }
    const Value ratio = in[1] ? mil::reshape(mil::cast(in[1], DType::fp32), {}) : b.scalar(DType::fp32, 0.5);
    const Value kept = mil::greater_equal(b.noise(x.shape(), {Kind::uniform, seed}), ratio);
    return Outputs{x * mil::cast(mil::cast(kept, DType::fp32) / (1.0 - ratio), x.dtype()), kept};
  };
}

const Operators kOperators{
    {"Bernoulli", bernoulli},
    {"Dropout", dropout},
    {"Multinomial", multinomial},
    {"RandomNormal", distribution(Kind::normal)},
    {"RandomNormalLike", distribution(Kind::normal)},
    {"RandomUniform", distribution(Kind::uniform)},
    {"RandomUniformLike", distribution(Kind::uniform)},
};

}  // namespace
}  // namespace coreml_ep::onnx
