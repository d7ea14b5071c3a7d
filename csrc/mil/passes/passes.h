// Rewrites of weights that pay only if nothing else reads the values between. Unlike the rules they need use
// counts, so Builder::finish runs them once a program is complete. It is pruned before and after each.
#pragma once

#include "mil/builder.h"
#include "mil/ops/tensor.h"

namespace coreml_ep::mil {

void fold_channel_scales(Program& program);
void merge_projections(Program& program);

struct Pass {
  std::string_view name;  // for ORT_COREML_DISABLE_PASSES
  void (*run)(Program& program);
};

// In the order in which they run. These two rewrite different ops, so neither depends on the other.
inline constexpr Pass kPasses[] = {
    {"channel_scales", fold_channel_scales},
    {"merged_projections", merge_projections},
};

// `constant` as a vector over one axis of `y`, or null if it is computed or varies along another.
inline Value per_index(Value constant, Value y, int64_t axis) {
  if (!constant.constant() || constant.rank() > y.rank()) return {};
  const int64_t size = with_rank(constant, y.rank()).dim(axis);
  if (size != constant.count() || (size != 1 && size != y.dim(axis))) return {};
  return broadcast_to(reshape(constant, {size}), {y.dim(axis)});
}

}  // namespace coreml_ep::mil
