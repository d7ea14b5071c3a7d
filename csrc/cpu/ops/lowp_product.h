// The CPU back end's op for matrix products and channels-last convolutions in int8 or bf16.
// It gives activation(scale * (sums + sum_bias) + bias + residual) in the type of its output.
#pragma once

#include "cpu/kernels/elementwise.h"
#include "cpu/kernels/quantization.h"
#include "cpu/step.h"

namespace coreml_ep::cpu {

struct NarrowProduct {
  // x is [..., channels]: 8-bit, or fp32 to be rounded to bf16. The weight is [groups, taps * depth,
  // columns], or [taps, channels] if each group is one channel. Without a kernel, a group is a run of rows.
  Value x, weight;
  Value x_zero, weight_zero;  // a scalar; a scalar or one per column
  Ints kernel, strides, pad, dilations;
  int64_t groups = 1;

  Value sum_bias, bias;   // int32 and fp32, one per column
  Value scale;            // a scalar or one per column
  Value residual;         // fp32 for an fp32 result; or see below
  Activation activation;  // only a clamp, for 8-bit results
  Affine output;          // for 8-bit results

  // A residual of bytes is added to the quantised result, and their sum is quantised again. All three have
  // one type, and these are constant scalars.
  Value residual_scale, residual_zero, sum_scale, sum_zero;
  double step = 0;  // what one step of the quantised result counts in that sum

  static NarrowProduct of(const Op& op);
  mil::Arguments arguments() const;  // they point into this
  int64_t columns() const;           // of the result
};

void narrow_product_type(const Op& op, mil::OutputTypes& out);  // of the bare integer sums

inline constexpr mil::Def<Value(
    Value x, Value weight, Value x_zero, Value weight_zero, Value sum_bias, Value bias, Value scale,
    Value residual, Value residual_scale, Value residual_zero, Value sum_scale, Value sum_zero, Ints kernel,
    Ints strides, Ints pad, Ints dilations, int64_t groups, int64_t activation, double alpha, double beta,
    double output_scale, int64_t output_zero_point, double step)>
    narrow_product{"narrow_product",
                   "x weight x_zero? weight_zero? sum_bias? bias? scale? residual? residual_scale? "
                   "residual_zero? sum_scale? sum_zero? kernel strides pad dilations "
                   "groups activation alpha beta output_scale output_zero_point step",
                   {mil::Domain::mixed, narrow_product_type}};

// A convolution's weight as [groups, taps * depth, columns].
Value filter_matrices(Value weight, int64_t groups);

// The bounds of an activation that only clamps, or of none.
std::optional<Interval> bounds_of(const Activation& activation);

// max_pool of channels-last bytes.
void pool_bytes_type(const Op& op, mil::OutputTypes& out);
inline constexpr mil::Def<Value(Value x, Ints kernel, Ints strides, Ints pad, Ints dilations)> max_pool_bytes{
    "max_pool_bytes", "x kernel strides pad dilations", {mil::Domain::mixed, pool_bytes_type}};

}  // namespace coreml_ep::cpu
