// The CPU back end's own ops for products and windows. Passes bring them in; they never reach Core ML.
// Those with an epilogue give activation(scale * product + bias + residual), by output channel.
#pragma once

#include "cpu/steps/matmul/gemm.h"

namespace coreml_ep::cpu {

// An op with an epilogue has the operands "x weight bias? scale? residual?", and its first parameters are
// "activation alpha beta". The scale may be one constant for all channels.
enum Operand : uint8_t { kInput, kWeight, kBias, kScale, kResidual };

// The epilogue of one op, to be completed with the operands of each run.
class EpilogueOf {
 public:
  explicit EpilogueOf(const Op& op);  // also takes an op with fewer operands, and no parameters of this kind
  Epilogue operator()(const Call& call, int64_t channels) const;
  const Activation& activation() const { return fixed_.activation; }
  uint32_t overwrite() const { return overwrite_; }

 private:
  Epilogue fixed_;
  bool bias_ = false, scale_ = false, residual_ = false;
  uint32_t overwrite_ = 0;
};

// Only Program::replace makes one, so it needs no type rule. Its output may have any shape of the right size.
inline constexpr mil::Def<Value(Value x, Value y, Value bias, Value scale, Value residual, int64_t activation,
                                double alpha, double beta, bool transpose_x, bool transpose_y)>
    fused_matmul{"fused_matmul",
                 "x y bias? scale? residual? activation alpha beta transpose_x transpose_y",
                 {mil::Domain::floats, nullptr}};

// The same for matmul_blockwise.
inline constexpr mil::Def<Value(Value x, Value data, Value bias, Value scale, Value residual,
                                Value block_scale, Value offset, int64_t activation, double alpha,
                                double beta, bool round_x)>
    fused_blockwise{"fused_blockwise",
                    "x data bias? scale? residual? block_scale offset? activation alpha beta round_x",
                    {mil::Domain::mixed, nullptr}};

}  // namespace coreml_ep::cpu
