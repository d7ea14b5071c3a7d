#include "cpu/ops/fused.h"

namespace coreml_ep::cpu {

EpilogueOf::EpilogueOf(const Op& op) : bias_(op.inputs.size() > kBias && op[kBias]) {
  if (op.inputs.size() <= kResidual) return;
  fixed_.activation = {static_cast<Activation::Kind>(op.params[0].integer),
                       static_cast<float>(op.params[1].real), static_cast<float>(op.params[2].real)};
  if (op[kScale]) {
    const auto factor = op[kScale].scalar();
    fixed_.alpha = static_cast<float>(factor.value_or(1));
    scale_ = !factor;
  }
  residual_ = static_cast<bool>(op[kResidual]);
  if (residual_ && std::count(op.inputs.begin(), op.inputs.end(), op[kResidual]) == 1) {
    overwrite_ = 1U << kResidual;
  }
}

Epilogue EpilogueOf::operator()(const Call& call, int64_t channels) const {
  Epilogue epilogue = fixed_;
  if (bias_) epilogue.bias = call.in(kBias);
  if (scale_) epilogue.scale = call.in(kScale);
  if (residual_) epilogue.residual = call.in(kResidual);
  epilogue.residual_stride = channels;
  return epilogue;
}

}  // namespace coreml_ep::cpu
