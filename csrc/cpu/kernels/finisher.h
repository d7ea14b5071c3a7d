// Applies a Finish to one vector of channels at any number of positions.
#pragma once

#include "cpu/kernels/finish.h"
#include "cpu/kernels/unroll.h"

namespace coreml_ep::cpu {
namespace {

class Finisher {
 public:
  // The result and the residual have the same layout, and both are counted from channel 0.
  HWY_INLINE Finisher(const Finish& finish, float* result, int64_t channel, int64_t count)
      : scale_(finish.scale ? load(finish.scale + channel, count) * splat(finish.alpha)
                            : splat(finish.alpha)),
        bias_(finish.bias ? load(finish.bias + channel, count) : splat(0)),
        low_(splat(finish.low)),
        high_(splat(finish.high)),
        residual_(finish.residual ? finish.residual + channel : nullptr),
        result_(result + channel),
        count_(count) {}

  HWY_INLINE void put(Vec sum, int64_t offset) const {
    sum = hn::MulAdd(sum, scale_, bias_);
    if (residual_) sum += load(residual_ + offset, count_);
    store(clamp(sum, low_, high_), result_ + offset, count_);
  }

  HWY_INLINE void fetch(int64_t offset) const {
    __builtin_prefetch(result_ + offset, 1, 2);
    if (residual_) __builtin_prefetch(residual_ + offset, 0, 2);
  }

 private:
  Vec scale_, bias_, low_, high_;
  const float* residual_;
  float* result_;
  int64_t count_;
};

}  // namespace
}  // namespace coreml_ep::cpu
