// Transposing, joining and reshaping, which mostly move the real positions and add no op.
#include "mil/ops/tensor.h"
#include "padding/rules.h"

namespace coreml_ep::padding {
namespace {

constexpr int64_t kMaxListed = int64_t{1} << 26;  // positions; each new size computes them again

Results transpose(Site& site) {
  const Padded x = site.as_is(0);
  Layout layout;
  for (const int64_t axis : site.exact().ints("perm")) layout.push_back(x.layout[axis]);
  return {{site.emit({x.value})[0], layout}};
}

// Each part keeps its padding, so a key-value cache is not moved to close the gap.
Results concat(Site& site) {
  const int64_t joined = site.exact().integer("axis");
  const auto parts = static_cast<int>(site.exact().inputs.size());
  Layout layout = site.layout_of(0);
  for (int64_t axis = 0; axis < std::ssize(layout); ++axis) {
    std::vector<std::pair<int, int64_t>> axes;
    for (int i = 0; i < parts; ++i) axes.emplace_back(i, axis);
    layout[axis] = site.shared(axes);
  }
  Values operands;
  Indices positions;
  int64_t offset = 0;
  for (int i = 0; i < parts; ++i) {
    layout[joined] = site.layout_of(i)[joined];
    operands.push_back(site.arranged(i, layout).value);
    for (const int32_t position : layout[joined].listed()) positions.push_back(offset + position);
    offset += operands.back().dim(joined);
  }
  layout[joined] = Positions(std::move(positions));
  return {{site.emit(operands)[0], layout}};
}

// Some adjacent axes of a padded tensor.
struct Axes {
  Layout layout;
  Shape padded;

  void add(const Positions& positions, int64_t padded_size) {
    layout.push_back(positions);
    padded.push_back(padded_size);
  }
  int64_t count() const { return mil::product(real_shape(layout)); }
  int64_t padded_count() const { return mil::product(padded); }

  // Whether no padding comes between the real elements, provided that the first axis has a prefix.
  bool has_whole_rows() const {
    size_t axis = 0;
    while (axis < padded.size() && padded[axis] == 1) ++axis;
    while (++axis < padded.size()) {
      if (layout[axis].size() < padded[axis]) return false;
    }
    return true;
  }

  // The real positions when these axes are read as one.
  Positions flattened(const Site& site) const {
    if (has_whole_rows() && std::ranges::all_of(layout, &Positions::is_prefix)) return Positions(count());
    if (padded_count() > kMaxListed)
      site.refuse("it merges padded axes of ", padded, ", which are too large");
    Indices flat{0};
    for (size_t axis = 0; axis < layout.size(); ++axis) {
      Indices finer;
      for (const int32_t outer : flat) {
        for (int64_t i = 0; i < layout[axis].size(); ++i)
          finer.push_back(outer * padded[axis] + layout[axis][i]);
      }
      flat = std::move(finer);
    }
    return Positions(std::move(flat));
  }

  // The same sizes with the layout that flattens to `flat`, if there is one.
  std::optional<Axes> split_from(const Positions& flat, const Site& site) const {
    if (flat.is_prefix() && has_whole_rows()) return *this;
    const Ints strides = mil::strides_of(real_shape(layout)), padded_strides = mil::strides_of(padded);
    Axes split;
    for (size_t axis = 0; axis < layout.size(); ++axis) {
      Indices positions(layout[axis].size());
      for (size_t i = 0; i < positions.size(); ++i)
        positions[i] = flat[i * strides[axis]] / padded_strides[axis] % padded[axis];
      if (std::ranges::adjacent_find(positions, std::greater_equal()) != positions.end()) return std::nullopt;
      split.add(Positions(std::move(positions)), padded[axis]);
    }
    return split.flattened(site) == flat ? std::optional(split) : std::nullopt;
  }
};

// The smallest groups of axes that hold as many elements before the reshape as after it, at both sizes.
std::vector<std::pair<Axes, Axes>> groups_of(const Padded& x, const Pair<Value>& result) {
  std::vector<std::pair<Axes, Axes>> groups;
  const int64_t rank = x.value.rank(), new_rank = result.exact.rank();
  for (int64_t axis = 0, new_axis = 0; axis < rank || new_axis < new_rank;) {
    auto& [from, to] = groups.emplace_back();
    do {
      if (new_axis == new_rank || (axis < rank && from.padded_count() <= to.padded_count())) {
        from.add(x.layout[axis], x.value.dim(axis));
        ++axis;
      } else {
        to.add(Positions(result.exact.dim(new_axis)), result.largest.dim(new_axis));
        ++new_axis;
      }
    } while (from.padded_count() != to.padded_count() || from.count() != to.count());
  }
  return groups;
}

const Rules kRules{{&mil::transpose, transpose}, {&mil::concat, concat}};

}  // namespace

// [2, 3 of 4, H] as [8, H] has the real rows 0, 1, 2, 4, 5, 6, and the way back finds the prefix again.
Results pad_reshape(Site& site) {
  Padded x = site.as_is(0);
  const auto groups = groups_of(x, site.match().result);
  Shape merged;
  for (const auto& [from, to] : groups) merged.push_back(from.padded_count());
  x.operand = -1;
  Layout layout;
  for (size_t i = 0; i < groups.size(); ++i) {
    const auto& [from, to] = groups[i];
    const Positions flat = from.flattened(site);
    std::optional<Axes> split = to.split_from(flat, site);
    if (site.decide(Edit::gather, x.operand, i, !split)) {
      Indices indices = to.flattened(site).nearest(merged[i]);
      for (int32_t& index : indices) index = flat[index];
      x.value = mil::reshape(x.value, merged);
      x.value = site.gathered(x, i, std::move(indices), merged[i]);
      split = to;
    }
    layout.insert(layout.end(), split->layout.begin(), split->layout.end());
  }
  return {{mil::reshape(x.value, site.match().result.largest.shape()), layout}};
}

}  // namespace coreml_ep::padding
