// The CPU back end's matrix products and channels-last convolutions. They never reach Core ML.
// Each gives activation(scale * (x · weight + sum_bias) + bias + residual) in the type of its output.
// Once ops have joined its epilogue, that output may have any shape of the right size.
#pragma once

#include "cpu/kernels/elementwise.h"
#include "cpu/kernels/quantization.h"
#include "cpu/ops/window.h"

namespace coreml_ep::cpu {

struct ProductParams {
  Window window;  // of rank 0 for a matrix product
  int64_t groups = 1;
  bool transpose_x = false, transpose_weight = false;
  bool sums_directly = false;  // and not by Winograd
  bool round_x = false;        // see mil::matmul_blockwise
  Activation activation;       // only a clamp, for an 8-bit result
  Affine output;               // of an 8-bit result
  // An 8-bit result takes a residual of its own type: both are dequantised, added and quantised to `sum`.
  struct {
    Affine result, residual, sum;
  } addition;
};

enum Operand : uint8_t {
  kInput,
  kWeight,
  kBias,
  kScale,
  kResidual,
  kWeightScale,
  kWeightZero,
  kInputZero,
  kSumBias
};

void product_type(const Op& op, mil::OutputTypes& out);  // of the bare sums

struct ProductOp
    : mil::Def<Value(Value, Value, Value, Value, Value, Value, Value, Value, Value, ProductParams)> {
  constexpr ProductOp(std::string_view name, mil::Domain domain)
      : Def(name, "x weight bias? scale? residual? weight_scale? weight_zero? x_zero? sum_bias? params",
            {domain, product_type}) {}
};

// mil::matmul and mil::matmul_blockwise with an epilogue. Only Program::replace makes these two.
inline constexpr ProductOp fused_matmul{"fused_matmul", mil::Domain::floats};
inline constexpr ProductOp fused_blockwise{"fused_blockwise", mil::Domain::mixed};
// The weight is [C_out, C_in / groups, ...], as in MIL.
inline constexpr ProductOp conv_last{"conv_last", mil::Domain::floats};
// The weight is [..., C].
inline constexpr ProductOp depthwise_last{"depthwise_last", mil::Domain::floats};
// x is 8-bit, or fp32 to be rounded to bf16. The weight is [groups, taps * depth, columns], or [taps,
// channels] for a depthwise convolution. Without a window, a group is a run of rows with a matrix of its own.
inline constexpr ProductOp lowp_product{"lowp_product", mil::Domain::mixed};

// One of those ops, with its operands by name.
struct Product {
  const ProductOp* def;
  Value x, weight;
  Value bias;                       // one for each column
  Value scale;                      // a scalar, or one for each column
  Value residual;                   // laid out as the result is
  Value weight_scale, weight_zero;  // by block; for lowp, zero points by column or a scalar
  Value x_zero, sum_bias;           // for lowp: a scalar; an int32 for each column
  ProductParams params;
  const Op* op = nullptr;  // that it was read from

  bool is(const ProductOp& other) const { return def == &other; }
  int64_t columns() const;                 // of the result, in all groups together
  int64_t depth() const;                   // the terms of each sum
  size_t index_of(Operand operand) const;  // among the operands of `op`

  mil::Arguments arguments() const;  // they point into this
  Value emit() const { return mil::emit(arguments())[0]; }
};

// Also reads MIL's matmul, linear and matmul_blockwise. Nothing for any other op.
std::optional<Product> product_of(const Op& op);

// A convolution's weight as lowp_product takes it.
Value filter_matrices(Value weight, int64_t groups);

// The bounds of an activation that only clamps, or of none.
std::optional<Interval> bounds_of(const Activation& activation);
// The bounds of an 8-bit result, in steps from its zero point.
Interval quantized_bounds(const ProductParams& params);

}  // namespace coreml_ep::cpu
