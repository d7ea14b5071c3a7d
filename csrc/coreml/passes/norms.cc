// Layer and RMS normalisation in fp16, where squares overflow from 256 and a usual epsilon rounds to 0.
// Both are unchanged if x is scaled by s and epsilon by s², so each row is scaled to a size that suits.
#include <cmath>

#include "coreml/range.h"
#include "mil/ops/reduction.h"

namespace coreml_ep::coreml {
namespace {

// Beyond these limits no scale fits both the terms of the mean and epsilon into fp16.
constexpr double kSmallestEpsilon = 0x1p-42, kLargestEpsilon = 1;
constexpr int64_t kLongestRow = 1 << 16;
// The result moves by at most half of epsilon's relative error.
constexpr double kEpsilonError = 1.0 / 64;
// The largest deviation in a scaled row. Its square fits fp16, and the variance dwarfs the scaled epsilon.
constexpr double kScaledPeak = 64;

bool can_scale(const Op& op) {
  const double epsilon = op.param("epsilon").real;
  const int64_t length = mil::product(op[0].shape().from(op.ints("axes")[0]));
  return epsilon >= kSmallestEpsilon && epsilon <= kLargestEpsilon && length <= kLongestRow;
}

bool fits_half(double epsilon) {
  const double rounded = mil::half_to_float(mil::float_to_half(static_cast<float>(epsilon)));
  return std::abs(rounded - epsilon) <= kEpsilonError * epsilon;
}

Value in_fp32(Value x) { return x ? mil::cast(x, DType::fp32) : x; }

Value peak_of(Value x, const Ints& axes) { return mil::reduce_max(mil::abs(x), axes, /*keep_dims=*/true); }

// S6: gamma and beta must be constants.
Value plain_layer_norm(Value x, Value gamma, Value beta, const Ints& axes, double epsilon) {
  const bool inner_gamma = !gamma || gamma.constant(), inner_beta = !beta || (inner_gamma && beta.constant());
  Value y = mil::layer_norm(x, inner_gamma ? gamma : Value(), inner_beta ? beta : Value(), axes, epsilon);
  if (!inner_gamma) y = y * gamma;
  return inner_beta ? y : y + beta;
}

}  // namespace

// P2. A quiet row is divided by `least`, which makes the new epsilon exact. Any other row is scaled to a
// variance beside which neither epsilon counts. The mean goes first, or scaling would round deviations away.
Value legal_layer_norm(const Op& op, Value x, Value gamma, Value beta) {
  const double epsilon = op.param("epsilon").real;
  const Ints axes = op.ints("axes");
  if (x.dtype() != DType::fp16 || fits_half(epsilon)) return plain_layer_norm(x, gamma, beta, axes, epsilon);
  if (!can_scale(op)) {
    return mil::cast(plain_layer_norm(in_fp32(x), in_fp32(gamma), in_fp32(beta), axes, epsilon), DType::fp16);
  }
  const double least = std::exp2(std::floor(std::log2(epsilon / kSmallestNormalHalf) / 2));
  const Value centred = x - mil::reduce_mean(x, axes, /*keep_dims=*/true);
  const Value divisor = mil::maximum(peak_of(centred, axes) * (1 / kScaledPeak), mil::like(x, least));
  return plain_layer_norm(centred / divisor, gamma, beta, axes, epsilon / (least * least));
}

// P6: x and the root of epsilon are first scaled to at most 1.
Value legal_rms_norm(const Op& op, Value x, Value gamma) {
  if (x.dtype() != DType::fp16 || !can_scale(op)) {
    return mil::cast(mil::expand_like(op, Values{in_fp32(x), in_fp32(gamma)})[0], x.dtype());
  }
  const Ints axes = op.ints("axes");
  const double root = std::sqrt(op.param("epsilon").real), least = std::max(root, kSmallestNormalHalf);
  const Value divisor = mil::maximum(peak_of(x, axes), mil::like(x, least));
  const Value scaled = x / divisor, floor = least / divisor * (root / least);
  const Value y =
      scaled * mil::rsqrt(mil::reduce_mean(scaled * scaled, axes, /*keep_dims=*/true) + floor * floor);
  return gamma ? y * gamma : y;
}

}  // namespace coreml_ep::coreml
