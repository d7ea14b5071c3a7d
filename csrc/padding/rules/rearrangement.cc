// Chains that the two programs write in different ways, such as a pad to a multiple between two reshapes,
// which are one reshape where there is no pad. The host follows the exact chain, and the program gathers.
#include "mil/ops/elementwise.h"
#include "mil/ops/interpolation.h"
#include "mil/ops/tensor.h"
#include "padding/rules.h"
#include "padding/rules/selection.h"

namespace coreml_ep::padding {
namespace {

// Elements move in rows: the last axis of the source if that stays together, or else one by one.
// A grid is the axes before the last ones that an op leaves alone, and then the rows in those.
Shape grid_of(const Shape& shape, int64_t axes, int64_t row) {
  Shape grid = shape.first(axes);
  grid.push_back(mil::product(shape.from(axes)) / row);
  return grid;
}

int64_t changed_axes(const Op& op) {
  const auto changes = [&](int64_t axis) {
    return op.is(mil::transpose) ? op.ints("perm")[axis] != axis : touches(op, axis);
  };
  int64_t axes = op.is(mil::reshape) ? 0 : op[0].rank();
  while (axes > 0 && !changes(axes - 1)) --axes;
  return axes;
}

int64_t padded_axes(const Shape& real, const Shape& padded) {
  int64_t axes = std::ssize(real);
  while (axes > 0 && real[axes - 1] == padded[axes - 1]) --axes;
  return axes;
}

int64_t row_length(Site& site, const Padded& x) {
  const auto [exact, largest] = site.match().result;
  const int64_t row = x.value.rank() > 0 ? x.value.dim(-1) : 1;
  const auto keeps = [&](const Shape& shape, int64_t axes) {
    return mil::product(shape.from(axes)) % row == 0;
  };
  bool whole = keeps(x.value.shape(), padded_axes(real_shape(x.layout), x.value.shape())) &&
               keeps(exact.shape(), padded_axes(exact.shape(), largest.shape()));
  for (const Op* op : site.match().chains.exact.ops) whole &= keeps((*op)[0].shape(), changed_axes(*op));
  return site.decide(Edit::rewrite, -1, 0, !whole) ? 1 : row;
}

// The offset of every combination of one index for each axis.
Indices offsets(const Site& site, const std::vector<Indices>& indices, const Ints& strides) {
  Indices all{0};
  for (size_t axis = 0; axis < indices.size(); ++axis) {
    site.require_small({DType::int32, {std::ssize(all), std::ssize(indices[axis])}});
    Indices finer;
    for (const int32_t outer : all) {
      for (const int32_t index : indices[axis])
        finer.push_back(outer == kFill || index == kFill ? kFill : outer + index * strides[axis]);
    }
    all = std::move(finer);
  }
  return all;
}

Indices real_rows(const Site& site, const Padded& x, int64_t row) {
  const int64_t axes = padded_axes(real_shape(x.layout), x.value.shape());
  const Shape grid = grid_of(x.value.shape(), axes, row);
  site.require_small({DType::int32, grid});
  std::vector<Indices> indices;
  for (int64_t axis = 0; axis < axes; ++axis) indices.push_back(x.layout[axis].listed());
  indices.push_back(Positions(grid.back()).listed());
  return offsets(site, indices, mil::strides_of(grid));
}

Indices rows_after(const Site& site, const Op& op, const Indices& rows, int64_t row) {
  const int64_t axes = changed_axes(op);
  const Shape grid = grid_of(op[0].shape(), axes, row);
  Ints order = mil::iota(0, axes + 1);
  std::vector<Indices> indices;
  for (int64_t axis = 0; axis <= axes; ++axis) {
    if (axis < axes && op.is(mil::transpose)) order[axis] = op.ints("perm")[axis];
    const bool picks = axis < axes && selects(op) && touches(op, axis);
    indices.push_back(picks ? sources_of(site, op, axis) : Positions(grid[order[axis]]).listed());
  }
  Indices moved = offsets(site, indices, mil::permute(mil::strides_of(grid), order));
  for (int32_t& each : moved) each = each == kFill ? kFill : rows[each];
  return moved;
}

// The rows of the exact result, each repeated into the padding after it.
Indices spread_rows(const Site& site, const Indices& rows, int64_t row) {
  const auto [exact, largest] = site.match().result;
  const int64_t axes = padded_axes(exact.shape(), largest.shape());
  const Shape grid = grid_of(largest.shape(), axes, row);
  site.require_small({DType::int32, grid});
  Indices padded(mil::product(grid));
  spread(prefix_layout(grid_of(exact.shape(), axes, row)), grid, sizeof(int32_t), rows.data(), padded.data());
  return padded;
}

// A table [terms, points] of the exact program, for `points` results.
Value padded_table(Site& site, Value table, int operand, int64_t step, int64_t points) {
  const mil::Type type{table.dtype(), {table.dim(0), points}};
  std::vector<std::byte> bytes(type.bytes());
  spread(prefix_layout(table.shape()), type.shape, mil::size_of(type.dtype), table.constant()->bytes().get(),
         bytes.data());
  return site.hidden(Edit::hoist, operand, step, type, bytes.data());
}

}  // namespace

Results pad_rearrangement(Site& site) {
  const auto [exact, largest] = site.match().result;
  const Chain& chain = site.match().chains.exact;
  Padded x = site.as_is(0);
  const int64_t row = row_length(site, x), count = largest.count() / row;
  Indices rows = real_rows(site, x, row);
  for (const Op* op : chain.ops) rows = rows_after(site, *op, rows, row);
  rows = spread_rows(site, rows, row);

  x = {mil::reshape(x.value, {x.value.count() / row, row}), {}};
  Value y = site.gathered(x, 0, without_fills(rows), count);
  if (const auto fill = site.decide_fill(0, chain.fill)) {
    std::vector<uint8_t> keeps;
    for (const int32_t each : rows) keeps.push_back(each != kFill);
    const Value mask = site.hidden(Edit::fill, -1, 0, {DType::boolean, {count, 1}}, keeps.data());
    y = mil::select(mask, y, mil::like(y, *fill));
  }
  return {{mil::reshape(y, largest.shape()), prefix_layout(exact.shape())}};
}

Results pad_resampling(Site& site) {
  const auto [exact, largest] = site.match().result;
  Padded x{site.with_prefix(0, mil::iota(0, exact.rank())).value, {}};
  int64_t step = 0;
  for (const Op* op : site.match().chains.exact.ops) {
    const int64_t axis = op->integer("axis"), points = std::max(largest.dim(axis), op->output().dim(axis));
    const auto inside = [&](int64_t index) { return index >= 0 && index < (*op)[0].dim(axis); };
    if (!std::ranges::all_of((*op)[1].ints(), inside)) site.refuse("an index is out of range");
    const Value indices = padded_table(site, (*op)[1], 1, step, points);
    x.value = mil::interpolate(x.value, indices, padded_table(site, (*op)[2], 2, step++, points), axis);
  }
  for (int64_t axis = 0; axis < exact.rank(); ++axis) {
    if (x.value.dim(axis) != largest.dim(axis))
      x.value = site.gathered(x, axis, Positions(exact.dim(axis)).listed(), largest.dim(axis));
  }
  return {{x.value, prefix_layout(exact.shape())}};
}

}  // namespace coreml_ep::padding
