// Slices, pads, tiles, reversals and nearest resizing. Each says, axis by axis, which source position every
// result comes from. Where the largest program picks the same real elements, its ops stay; elsewhere, as for
// a slice from the end, the host gives the indices.
#include "padding/rules/selection.h"

#include <bit>

#include "mil/ops/convolution.h"
#include "mil/ops/elementwise.h"
#include "mil/ops/tensor.h"
#include "padding/rules.h"

namespace coreml_ep::padding {

bool touches(const Op& op, int64_t axis) {
  if (op.is(mil::reverse)) return op.ints("axes").contains(axis);
  return op.is(mil::gather) ? op.integer("axis") == axis : op.output().dim(axis) != op[0].dim(axis);
}

Indices sources_of(const Site& site, const Op& op, int64_t axis) {
  const int64_t size = op[0].dim(axis), new_size = op.output().dim(axis);
  const auto each = [&](auto source) {
    Indices sources(new_size);
    for (int64_t i = 0; i < new_size; ++i) sources[i] = source(i);
    return sources;
  };
  if (op.is(mil::reverse)) return each([&](int64_t i) { return size - 1 - i; });
  if (op.is(mil::concat)) return each([&](int64_t i) { return i < size ? i : kFill; });
  if (op.is(mil::tile)) return each([&](int64_t i) { return i % size; });
  if (op.is(mil::upsample_nearest_neighbor)) return each([&](int64_t i) { return i / (new_size / size); });
  if (op.is(mil::slice_by_index)) {
    const int64_t begin = op.ints("begin")[axis], stride = op.ints("stride")[axis];
    return each([&](int64_t i) { return begin + i * stride; });
  }
  if (op.is(mil::gather)) {
    const Ints indices = op[1].ints();
    return each([&](int64_t i) {
      if (indices[i] < -size || indices[i] >= size) site.refuse("the index ", indices[i], " is out of range");
      return (indices[i] + size) % size;
    });
  }
  const int64_t before = op.ints("pad")[2 * axis];
  const std::string_view mode = op.text("mode");
  return each([&](int64_t i) -> int64_t {
    const int64_t at = i - before, edge = std::clamp<int64_t>(at, 0, size - 1);
    if (at == edge || mode == "replicate") return edge;
    return mode == "reflect" ? 2 * edge - at : kFill;
  });
}

Indices without_fills(Indices sources) {
  std::ranges::replace(sources, kFill, 0);
  return sources;
}

namespace {

// Nothing if no op touches the axis.
std::optional<Indices> sources_of(const Site& site, const Chain& selection, int64_t axis) {
  std::optional<Indices> sources;
  for (const Op* op : selection.ops) {
    if (!touches(*op, axis)) continue;
    Indices next = sources_of(site, *op, axis);
    for (int32_t& source : next) source = sources && source != kFill ? (*sources)[source] : source;
    sources = std::move(next);
  }
  return sources;
}

struct AxisPlan {
  bool touched;    // by either program
  Indices wanted;  // the source positions that the real results need
  Indices picked;  // those that the largest program takes
  bool gathers;
};

AxisPlan plan_axis(Site& site, const Padded& x, int64_t axis) {
  const auto exact = sources_of(site, site.match().chains.exact, axis);
  const auto largest = sources_of(site, site.match().chains.largest, axis);
  AxisPlan plan{exact || largest, exact.value_or(Positions(x.layout[axis].size()).listed()),
                largest.value_or(Positions(x.value.dim(axis)).listed())};
  bool differs = false;
  for (size_t i = 0; i < plan.wanted.size(); ++i) {
    if (plan.wanted[i] == kFill) continue;
    plan.wanted[i] = x.layout[axis][plan.wanted[i]];
    differs |= plan.wanted[i] != plan.picked[i];
  }
  plan.gathers = site.decide(Edit::gather, -1, axis, plan.touched && differs);
  return plan;
}

Value apply_largest(const Chain& selection, Value x) {
  for (const Op* op : selection.ops) {
    Values operands{x};
    for (const Value table : op->inputs.subspan(1))
      operands.push_back(x.builder().constant(table.type(), table.constant()));
    x = mil::emit_like(*op, operands)[0];
  }
  return x;
}

Value apply_gathers(Site& site, Padded x, const std::vector<AxisPlan>& plans) {
  x.operand = -1;
  for (size_t axis = 0; axis < plans.size(); ++axis) {
    const AxisPlan& plan = plans[axis];
    const auto size = std::ssize(plan.picked);
    if (plan.gathers) {
      x.value = site.gathered(x, axis, without_fills(plan.wanted), size);
    } else if (plan.picked != Positions(x.value.dim(axis)).listed()) {
      const Value indices =
          site.builder().constant({DType::int32, {size}}, without_fills(plan.picked).data());
      x.value = mil::gather(x.value, indices, axis);
    }
  }
  return x.value;
}

// Writes the exact program's constant where it pads and the ops so far have left something else.
Value apply_fills(Site& site, Value x, const std::vector<AxisPlan>& plans, bool gathered) {
  const auto& [exact, largest] = site.match().chains;
  const bool has_fills = !gathered && exact.fill && largest.fill &&
                         std::bit_cast<uint64_t>(*exact.fill) == std::bit_cast<uint64_t>(*largest.fill);
  for (size_t axis = 0; axis < plans.size(); ++axis) {
    const AxisPlan& plan = plans[axis];
    std::vector<uint8_t> keeps(plan.picked.size(), 1);
    bool needed = false;
    for (size_t i = 0; i < plan.wanted.size(); ++i) {
      keeps[i] = plan.wanted[i] != kFill;
      needed |= !keeps[i] && !(has_fills && plan.picked[i] == kFill);
    }
    const auto fill = site.decide_fill(axis, needed ? exact.fill : std::nullopt);
    if (!fill) continue;
    const Value mask = site.hidden(Edit::fill, -1, axis, {DType::boolean, {std::ssize(keeps)}}, keeps.data());
    x = mil::select(mil::along_axis(mask, axis, x.rank()), x, mil::like(x, exact.fill.value_or(*fill)));
  }
  return x;
}

}  // namespace

Results pad_selection(Site& site) {
  const Padded x = site.as_is(0);
  std::vector<AxisPlan> plans;
  Layout layout;
  for (int64_t axis = 0; axis < x.value.rank(); ++axis) {
    const AxisPlan& plan = plans.emplace_back(plan_axis(site, x, axis));
    layout.push_back(plan.touched || plan.gathers ? Positions(std::ssize(plan.wanted)) : x.layout[axis]);
  }
  const bool gathers = std::ranges::any_of(plans, &AxisPlan::gathers);
  const Value picked =
      gathers ? apply_gathers(site, x, plans) : apply_largest(site.match().chains.largest, x.value);
  return {{apply_fills(site, picked, plans, gathers), layout}};
}

}  // namespace coreml_ep::padding
