// Linear attention. The real tokens come first, and a token of zeros leaves the state as it is.
#include "mil/ops/linear_attention.h"

#include "padding/rules.h"

namespace coreml_ep::padding {
namespace {

Results linear_attention(Site& site) {
  using enum mil::LinearAttention::Operand;
  const Op& op = site.exact();
  if (op[kOffsets]) site.refuse("its sequences are packed");
  Values operands;
  for (int i = kState; i < kOffsets; ++i) {
    if (!op[i]) {
      operands.push_back({});
      continue;
    }
    const Padded x = site.arranged(i, prefix_layout(op[i].shape()));
    for (int64_t axis = i == kState ? 1 : 2; axis < op[i].rank(); ++axis) site.require_whole(x, axis);
    operands.push_back(i == kState || i == kQuery ? x.value : site.filled(x, {1}, 0));
  }
  operands.push_back({});
  const Values outputs = site.emit(operands);
  Results results;
  for (size_t i = 0; i < outputs.size(); ++i)
    results.push_back({outputs[i], prefix_layout(op.output(i).shape())});
  return results;
}

const Rules kRules{{&mil::linear_attention, linear_attention}};

}  // namespace
}  // namespace coreml_ep::padding
