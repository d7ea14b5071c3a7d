// Products and attention. On an axis that is summed over, the padding of both operands becomes zeros.
#include "mil/ops/linear.h"

#include <cmath>

#include "mil/ops/elementwise.h"
#include "mil/ops/quantized.h"
#include "mil/ops/tensor.h"
#include "padding/rules.h"

namespace coreml_ep::padding {
namespace {

Results matmul(Site& site) {
  const Op& op = site.exact();
  const bool integers = op.is(mil::matmul_integer);
  const int64_t rank = op.output().rank();
  const int64_t x_summed = op[0].rank() - (!integers && op.flag("transpose_x") ? 2 : 1);
  const int64_t y_summed = op[1].rank() - (!integers && op.flag("transpose_y") ? 1 : 2);
  const Positions summed = site.shared({{0, x_summed}, {1, y_summed}});
  Layout batch;
  for (int64_t axis = 0; axis < rank - 2; ++axis)
    batch.push_back(site.shared({{0, axis - rank + op[0].rank()}, {1, axis - rank + op[1].rank()}}));

  Layout result = batch;
  Values operands(op.inputs.size());
  for (const auto& [operand, axis] : {std::pair(0, x_summed), std::pair(1, y_summed)}) {
    const bool sums_last = axis == op[operand].rank() - 1;
    const Positions free = site.layout_of(operand)[sums_last ? axis - 1 : axis + 1];
    Layout layout = batch;
    layout.insert(layout.end(), {sums_last ? free : summed, sums_last ? summed : free});
    const Padded x = site.broadcasting(operand, layout);
    const Padded zero_point = integers ? site.broadcasting(operand + 2, layout) : Padded();
    if (integers) operands[operand + 2] = zero_point.value;
    operands[operand] = site.filled(x, {axis}, zero_point.value ? zero_point.value : mil::like(x.value, 0));
    result.push_back(free);
  }
  return {{site.emit(operands)[0], result}};
}

// x [..., K] and weights.
Results project(Site& site) {
  const Padded x = site.as_is(0);
  site.require_whole(x, x.value.rank() - 1);
  Values operands{x.value};
  for (size_t i = 1; i < site.exact().inputs.size(); ++i) operands.push_back(site.fixed(i));
  Layout layout = x.layout;
  layout.back() = Positions(site.exact().output().dim(-1));
  return {{site.emit(operands)[0], layout}};
}

// Which keys each query may see, where the op's own causal flag would count the padding.
Value causal_mask(Site& site, const Positions& rows, const Positions& keys, const Shape& shape) {
  const Indices row_at = rows.nearest(shape[0]), key_at = keys.nearest(shape[1]);
  const int64_t offset = site.exact().integer("causal_offset");
  std::vector<uint8_t> visible;
  for (const int32_t row : row_at) {
    for (const int32_t key : key_at) visible.push_back(key <= row + offset);
  }
  return site.hidden(Edit::rewrite, -1, 0, {DType::boolean, shape}, visible.data());
}

// Padded keys get a score of -inf. A large finite number would not do: a real query whose keys are all masked
// by one would then look at the padding.
Results attention(Site& site) {
  constexpr int kQuery = 0, kKey = 1, kValue = 2, kMask = 3, kKeep = 4;
  const Op &op = site.exact(), &largest = site.largest();
  const bool grouped = largest[kQuery].dim(1) != largest[kKey].dim(1);
  const Positions batch = site.shared({{kQuery, 0}, {kKey, 0}, {kValue, 0}, {kMask, 0}});
  const Positions heads = site.layout_of(kQuery)[1], key_heads = grouped ? Positions(op[kKey].dim(1)) : heads;
  const Positions rows = site.layout_of(kQuery)[2], keys = site.shared({{kKey, 2}, {kValue, 2}});
  const Positions depth = site.shared({{kQuery, 3}, {kKey, 3}}), width = site.layout_of(kValue)[3];
  const Padded query = site.arranged(kQuery, {batch, heads, rows, depth});
  const Padded key = site.arranged(kKey, {batch, key_heads, keys, depth});
  const Padded value = site.arranged(kValue, {batch, key_heads, keys, width});
  if (grouped && key.value.dim(1) > 1) {
    site.require_whole(query, 1);
    site.require_whole(key, 1);
  }

  Value mask = site.broadcasting(kMask, {batch, heads, rows, keys}).value;
  Value keep = site.broadcasting(kKeep, {batch, heads, rows, keys}).value;
  const auto keep_only = [&](Value visible) {
    const Value kept = mask ? mask : mil::like(query.value, 0);
    mask = mil::with_rank(mil::select(visible, kept, mil::like(kept, -HUGE_VAL)), 4);
  };
  bool causal = op.flag("causal");
  const bool moved = !rows.is_prefix() || !keys.is_prefix() ||
                     op.integer("causal_offset") != largest.integer("causal_offset");
  if (causal && site.decide(Edit::rewrite, -1, 0, moved)) {
    const Value visible = causal_mask(site, rows, keys, {query.value.dim(2), key.value.dim(2)});
    const Value hidden = mil::select(visible, mil::like(query.value, 0), mil::like(query.value, -HUGE_VAL));
    if (keep) keep = mil::select(visible, keep, mil::like(keep, 0));
    if (keep) keep_only(visible);
    if (!keep) mask = mil::with_rank(mask ? mask + hidden : hidden, 4);  // a NaN under it still counts
    causal = false;
  }
  if (Value real = site.mask(key, {2})) {
    real = mil::reshape(real, {key.value.dim(2)});
    keep_only(real);
    // An infinite query gives NaN with a key of zeros, which must not count where all real keys are
    // discarded.
    if (keep && keep.scalar() != 1) keep = mil::select(real, keep, mil::like(keep, 0));
  }

  // A scale may depend on the size too, as 1 / sqrt(length) does.
  Value scaled = site.filled(query, {3}, 0);
  double scale = op.real("scale");
  if (site.decide(Edit::rescale, -1, 0, scale != largest.real("scale"))) {
    scaled = scaled * site.hidden_reals(0, {}, {op.real("scale")}, scaled.dtype());
    scale = 1;
  }
  const auto& def = op.is(mil::attention) ? mil::attention : mil::guarded_attention;
  const Value out = def(scaled, site.filled(key, {2, 3}, 0), site.filled(value, {2}, 0), mask, keep, scale,
                        causal, causal ? op.integer("causal_offset") : 0);
  return {{out, {batch, heads, rows, width}}};
}

const Rules kRules{{&mil::matmul, matmul},
                   {&mil::matmul_integer, matmul},
                   {&mil::linear, project},
                   {&mil::matmul_blockwise, project},
                   {&mil::attention, attention, "scale causal causal_offset"},
                   {&mil::guarded_attention, attention, "scale causal causal_offset"}};

}  // namespace
}  // namespace coreml_ep::padding
