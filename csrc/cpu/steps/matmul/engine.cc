// The step for matrix products and dense convolutions: it runs the first engine that takes the product.
#include "cpu/steps/matmul/engine.h"

#include "mil/ops/linear.h"
#include "mil/ops/quantized.h"

namespace coreml_ep::cpu {

EngineOffer offer_matmul, offer_winograd, offer_indirect_convolution, offer_lowp, offer_blockwise;

namespace {

// An engine for special cases stands before the general one for the same op.
constexpr EngineOffer* kEngines[] = {offer_matmul, offer_winograd, offer_indirect_convolution, offer_lowp,
                                     offer_blockwise};

Step product_step(const Op& op) {
  const Product p = product_of(op).value();
  for (EngineOffer* offer : kEngines) {
    const std::shared_ptr<const Engine> engine = offer(p);
    if (!engine) continue;
    const uint32_t weight = 1U << kWeight | 1U << p.index_of(kWeightScale) | 1U << p.index_of(kWeightZero);
    return {.run = [engine](const Call& call) { engine->run(call); },
            .scratch_bytes = engine->scratch_bytes(),
            .packed = engine->holds_weight() ? weight : 0,
            .overwrite = p.residual ? 1U << kResidual : 0,
            .flops = 2 * op.output().count() * p.depth()};
  }
  fail("no engine takes this ", op.def->name);
}

const Steps kSteps{{&mil::matmul, product_step},           {&mil::linear, product_step},
                   {&mil::matmul_blockwise, product_step}, {&fused_matmul, product_step},
                   {&fused_blockwise, product_step},       {&conv_last, product_step},
                   {&lowp_product, product_step}};

}  // namespace

EpilogueOf::EpilogueOf(const Product& p)
    : activation_(p.params.activation),
      columns_(p.columns()),
      scale_count_(p.scale ? p.scale.count() : 0),
      bias_(p.bias ? std::optional(p.index_of(kBias)) : std::nullopt),
      has_residual_(p.residual) {}

Epilogue EpilogueOf::operator()(const Call& call) const {
  return {.alpha = scale_count_ == 1 ? *call.in(kScale) : 1,
          .scale = scale_count_ > 1 ? call.in(kScale) : nullptr,
          .bias = bias_ ? call.in(*bias_) : nullptr,
          .residual = has_residual_ ? call.in(kResidual) : nullptr,
          .residual_stride = columns_,
          .activation = activation_};
}

}  // namespace coreml_ep::cpu
