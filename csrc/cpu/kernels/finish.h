// What a product or a window kernel does to its sums while they are still in registers.
#pragma once

#include <cstdint>

namespace coreml_ep::cpu {

inline constexpr float kUnbounded = __builtin_inff();

// result = clamp(alpha * scale * sum + bias + residual, low, high)
struct Finish {
  float alpha;
  const float *scale, *bias;  // by channel; each may be null
  const float* residual;      // may be null
  float low, high;            // unbounded if nothing is clamped
};

}  // namespace coreml_ep::cpu
