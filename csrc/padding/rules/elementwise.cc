// Ops that compute each element on its own. Their operands only have to agree on where the real ones are.
#include "mil/ops/elementwise.h"

#include "mil/ops/bitwise.h"
#include "mil/ops/quantized.h"
#include "padding/rules.h"

namespace coreml_ep::padding {
namespace {

bool divides_integers(const Op& op) {
  return mil::is_integer(op[0].dtype()) &&
         (op.is(mil::floor_div) || op.is(mil::trunc_div) || op.is(mil::trunc_mod) || op.is(mil::floor_mod));
}

Results conversion(Site& site) {
  const Padded x = site.as_is(0);
  return {{site.emit({x.value, site.fixed(1), site.fixed(2)})[0], x.layout}};
}

// The range that it chooses always includes 0.
Results dynamic_quantize(Site& site) {
  const Padded x = site.as_is(0);
  const Values out = site.emit({site.filled(x, mil::iota(0, x.value.rank()), 0)});
  return {
      {out[0], x.layout}, {out[1], prefix_layout(out[1].shape())}, {out[2], prefix_layout(out[2].shape())}};
}

const Rules kRules{{&mil::bitwise_and, pad_elementwise},
                   {&mil::quantize, conversion},
                   {&mil::dequantize, conversion},
                   {&mil::dynamic_quantize, dynamic_quantize}};

}  // namespace

Results pad_elementwise(Site& site) {
  const Op& op = site.exact();
  const int64_t rank = op.output().rank();
  Layout layout;
  for (int64_t axis = 0; axis < rank; ++axis) {
    std::vector<std::pair<int, int64_t>> axes;
    for (size_t i = 0; i < op.inputs.size(); ++i) axes.emplace_back(i, axis - rank + op[i].rank());
    layout.push_back(site.shared(axes));
  }
  Values operands;
  for (size_t i = 0; i < op.inputs.size(); ++i) {
    const Padded x = site.broadcasting(i, layout);
    const bool is_divisor = i == 1 && divides_integers(op);
    operands.push_back(is_divisor ? site.filled(x, mil::iota(0, x.value.rank()), 1) : x.value);
  }
  return {{site.emit(operands)[0], layout}};
}

}  // namespace coreml_ep::padding
