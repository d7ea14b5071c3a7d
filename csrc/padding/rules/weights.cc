// A compressed weight whose part in use depends on the size, as that of a quantised position table does.
#include "mil/ops/elementwise.h"
#include "mil/ops/quantized.h"
#include "mil/ops/tensor.h"
#include "padding/rules.h"

namespace coreml_ep::padding {
namespace {

constexpr int kData = 0, kScale = 1, kOffset = 2;

// A scale or an offset, ready to broadcast to `shape`.
Value per_element(Value parameter, const Shape& shape) {
  for (int64_t axis = 0; parameter && axis < parameter.rank(); ++axis) {
    const int64_t block = shape[axis] / parameter.dim(axis);
    if (block == 1 || parameter.dim(axis) == 1) continue;
    const Value blocks = mil::arange(parameter.builder(), shape[axis]) / static_cast<double>(block);
    parameter = mil::gather(parameter, blocks, axis);
  }
  return parameter;
}

Results blockwise_weight(Site& site) {
  const Op &op = site.exact(), &largest = site.largest();
  for (int64_t axis = 0; axis < op[kData].rank(); ++axis) {
    const auto block = [&](const Op& each) { return each[kData].dim(axis) / each[kScale].dim(axis); };
    // A real element must lie in the same block at both sizes.
    if (op[kScale].dim(axis) == 1 ? block(op) > block(largest) : block(op) != block(largest))
      site.refuse("the blocks of a weight depend on the size");
  }
  const Padded data = site.as_is(kData);
  Value scale = site.as_is(kScale).value, offset = site.as_is(kOffset).value;
  // It stays compressed if the largest program's agrees at the real positions.
  if (data.value.constant() && scale.constant() && (!offset || offset.constant()))
    return {{site.emit({data.value, scale, offset})[0], data.layout}};
  scale = per_element(scale, data.value.shape());
  offset = per_element(mil::widen_nibbles(offset), data.value.shape());
  return {{mil::centered(mil::widen_nibbles(data.value), offset, scale.dtype()) * scale, data.layout}};
}

Results affine_weight(Site& site) {
  const Padded data = site.as_is(kData);
  const Value zero_point = site.as_is(1).value, scale = site.as_is(2).value;
  if (data.value.constant() && zero_point.constant() && scale.constant())
    return {{site.emit({data.value, zero_point, scale})[0], data.layout}};
  const auto along = [&](Value x) {
    return mil::along_axis(x, site.exact().integer("axis"), data.value.rank());
  };
  return {{mil::centered(data.value, along(zero_point), scale.dtype()) * along(scale), data.layout}};
}

const Rules kRules{{&mil::constexpr_blockwise_shift_scale, blockwise_weight},
                   {&mil::constexpr_affine_dequantize, affine_weight}};

}  // namespace
}  // namespace coreml_ep::padding
