#include "padding/site.h"

#include <cmath>
#include <cstring>

#include "mil/ops/elementwise.h"
#include "mil/ops/tensor.h"

namespace coreml_ep::padding {
namespace {

// Each size keeps its hidden inputs and sends them with every run.
constexpr int64_t kMaxHiddenElements = int64_t{1} << 24;

std::pair<int, int> ids(Pair<Value> values) { return {values.exact.id(), values.largest.id()}; }

bool same_bytes(const mil::ConstantRef& a, const mil::ConstantRef& b) {
  return a->size() == b->size() &&
         (a->id() == b->id() || std::memcmp(a->bytes().get(), b->bytes().get(), a->size()) == 0);
}

bool same_constant(Pair<Value> constants) {
  return constants.exact.type() == constants.largest.type() &&
         same_bytes(constants.exact.constant(), constants.largest.constant());
}

// The pass that chooses fp16 knows a constant's range but not an input's. So a constant that fp16 cannot
// hold, such as a mask of -3e38, arrives divided by this power of two, and the product shows the pass what it
// is.
float scale_for_range(Value constant) {
  if (constant.dtype() != DType::fp32) return 1;
  return *constant.constant()->derived<float>(mil::Key("scale for range"), [&] {
    double largest = 0;
    for (const double x : constant.reals()) largest = std::max(largest, std::isfinite(x) ? std::abs(x) : 0);
    const bool tiny = largest > 0 && largest < 0x1p-14;
    return std::make_shared<float>(largest > 65504 ? 0x1p17F : tiny ? 0x1p-15F : 1);
  });
}

// Null if the division would round.
mil::ConstantRef divided(const mil::ConstantRef& data, float scale) {
  std::vector<float> numbers(data->size() / sizeof(float));
  std::memcpy(numbers.data(), data->bytes().get(), data->size());
  for (float& number : numbers) {
    if (!std::isnan(number) && number / scale * scale != number) return nullptr;
    number /= scale;
  }
  return mil::Constant::copy_of(numbers.data(), data->size());
}

}  // namespace

EditKey Site::key(Edit edit, int operand, int64_t axis) const {
  return {match_.place(), edit, operand, static_cast<int>(axis)};
}

bool Site::decide(Edit edit, int operand, int64_t axis, bool needed) {
  if (needed) walk_.edit_set.edits.emplace(key(edit, operand, axis), 0);
  return needed || walk_.edit_set.edits.contains(key(edit, operand, axis));
}

std::optional<double> Site::decide_fill(int64_t axis, std::optional<double> needed) {
  auto& edits = walk_.edit_set.edits;
  if (needed) return edits[key(Edit::fill, -1, axis)] = *needed;
  const auto found = edits.find(key(Edit::fill, -1, axis));
  return found == edits.end() ? std::nullopt : std::optional(found->second);
}

Layout Site::layout_of(int operand) const {
  const Pair<Value> values = match_.operands[operand];
  if (!values.exact) return {};
  return values.exact.constant() ? prefix_layout(values.exact.shape())
                                 : walk_.computed.at(ids(values)).layout;
}

Positions Site::shared(std::span<const std::pair<int, int64_t>> operand_axes) const {
  Positions best(1);
  int64_t best_count = -1;
  for (const auto& [operand, axis] : operand_axes) {
    const auto [exact, largest] = match_.operands[operand];
    if (!exact || axis < 0 || largest.dim(axis) == 1) continue;
    const int64_t count = exact.constant() ? 0 : largest.count();
    if (count <= best_count) continue;
    best =
        exact.constant() ? Positions(exact.dim(axis)) : walk_.computed.at(ids({exact, largest})).layout[axis];
    best_count = count;
  }
  return best;
}

Padded Site::arranged(int operand, const Layout& layout) {
  const Pair<Value> values = match_.operands[operand];
  if (!values.exact) return {};
  if (real_shape(layout) != values.exact.shape())
    refuse("an axis of ", values.exact.shape(), " broadcasts at this size but not at ",
           values.largest.shape());
  if (values.exact.constant()) return {place_constant(operand, layout), layout, operand};
  Padded x = walk_.computed.at(ids(values));
  x.operand = operand;
  for (int64_t axis = 0; axis < x.value.rank(); ++axis) {
    if (!decide(Edit::gather, operand, axis, x.layout[axis] != layout[axis])) continue;
    Indices indices = layout[axis].nearest(x.value.dim(axis));
    for (int32_t& index : indices) index = static_cast<int32_t>(x.layout[axis][index]);
    x.value = gathered(x, axis, std::move(indices), x.value.dim(axis));
    x.layout[axis] = layout[axis];
  }
  return x;
}

Padded Site::with_prefix(int operand, const Ints& axes) {
  Layout layout = layout_of(operand);
  for (const int64_t axis : axes) layout[axis] = Positions(layout[axis].size());
  return arranged(operand, layout);
}

Padded Site::broadcasting(int operand, const Layout& layout) {
  const Value largest = match_.operands[operand].largest;
  if (!largest) return {};
  Layout own(layout.end() - largest.rank(), layout.end());
  for (int64_t axis = 0; axis < largest.rank(); ++axis) {
    if (largest.dim(axis) == 1) own[axis] = Positions(1);
  }
  return arranged(operand, own);
}

Value Site::fixed(int operand) {
  const Pair<Value> values = match_.operands[operand];
  if (!values.exact) return {};
  if (values.exact.shape() != values.largest.shape())
    refuse(largest().def->name, " cannot take padding in a ", values.exact.type());
  if (!values.exact.constant()) return walk_.computed.at(ids(values)).value;
  if (!same_constant(values)) refuse("a weight of ", largest().def->name, " depends on the size");
  return builder().constant(values.largest.type(), values.largest.constant());
}

void Site::require_whole(const Padded& x, int64_t axis) const {
  if (x.is_padded(axis))
    refuse(largest().def->name, " cannot take padding on axis ", axis, " of ", real_shape(x.layout));
}

void Site::require_small(const mil::Type& table) const {
  if (table.count() > kMaxHiddenElements) refuse("padding would need a table of ", table, " for each size");
}

// The largest program's constant stays if it agrees at the real positions, as a causal mask does.
Value Site::place_constant(int operand, const Layout& layout) {
  const Pair<Value> values = match_.operands[operand];
  const mil::Type& type = values.largest.type();
  const auto unchanged = [&] { return builder().constant(type, values.largest.constant()); };
  if (!decide(Edit::hoist, operand, 0, /*needed=*/false) && same_constant(values)) return unchanged();
  if (mil::bits_of(type.dtype) < 8 || type.count() == 0)
    return type.count() == 0 ? unchanged() : fixed(operand);

  Walk::Placed& placed = walk_.placed[ids(values)];
  const size_t element_bytes = mil::size_of(type.dtype);
  if (placed.layout != layout || !placed.data) {
    const mil::ConstantRef exact = values.exact.constant();
    std::vector<std::byte> bytes(type.bytes());
    crop(layout, type.shape, element_bytes, values.largest.constant()->bytes().get(), bytes.data());
    const bool differs = std::memcmp(bytes.data(), exact->bytes().get(), exact->size()) != 0;
    spread(layout, type.shape, element_bytes, exact->bytes().get(), bytes.data());
    placed = {layout, mil::Constant::copy_of(bytes.data(), bytes.size()), differs};
  }
  if (!decide(Edit::hoist, operand, 0, placed.differs)) return unchanged();

  const float scale = scale_for_range(values.largest);
  const mil::ConstantRef scaled = scale == 1 ? nullptr : divided(placed.data, scale);
  const Value input = hidden(key(Edit::hoist, operand, 0), type, scaled ? scaled : placed.data);
  return scaled ? input * scale : input;
}

Value Site::hidden(const EditKey& key, const mil::Type& type, const mil::ConstantRef& data) {
  require_small(type);
  const auto known = walk_.edit_set.sharing.find(key);
  const int group = known == walk_.edit_set.sharing.end() ? -1 : known->second;
  auto found = std::ranges::find_if(walk_.hidden, [&](const HiddenInput& input) {
    return input.group == group && input.value.type() == type && same_bytes(input.data, data);
  });
  if (found == walk_.hidden.end()) {
    const Value input = builder().input(mil::text("padding_", walk_.hidden.size()), type);
    found = walk_.hidden.insert(found, {input, data, group});
  }
  walk_.hidden_index[key] = static_cast<int>(found - walk_.hidden.begin());
  return found->value;
}

Value Site::hidden(Edit edit, int operand, int64_t axis, const mil::Type& type, const void* data) {
  return hidden(key(edit, operand, axis), type, mil::Constant::copy_of(data, type.bytes()));
}

Value Site::hidden_integer(int64_t axis, int64_t number, DType dtype) {
  const auto narrow = static_cast<int32_t>(number);
  return mil::cast(hidden(Edit::bound, -1, axis, {DType::int32, {}}, &narrow), dtype);
}

Value Site::hidden_reals(int64_t axis, const Shape& shape, const std::vector<float>& numbers, DType dtype) {
  return mil::cast(hidden(Edit::rescale, -1, axis, {DType::fp32, shape}, numbers.data()), dtype);
}

Value Site::gathered(const Padded& x, int64_t axis, Indices indices, int64_t size) {
  indices.resize(size, indices.back());
  return mil::gather(x.value, hidden(Edit::gather, x.operand, axis, {DType::int32, {size}}, indices.data()),
                     axis);
}

Value Site::mask(const Padded& x, const Ints& axes) {
  Value all;
  for (const int64_t axis : axes) {
    if (!decide(Edit::mask, x.operand, axis, x.is_padded(axis))) continue;
    std::vector<uint8_t> real(x.value.dim(axis));
    for (int64_t i = 0; i < x.layout[axis].size(); ++i) real[x.layout[axis][i]] = 1;
    const Value vector =
        hidden(Edit::mask, x.operand, axis, {DType::boolean, {x.value.dim(axis)}}, real.data());
    const Value one = mil::along_axis(vector, axis, x.value.rank());
    all = all ? mil::logical_and(all, one) : one;
  }
  return all;
}

Value Site::filled(const Padded& x, const Ints& axes, Value fill) {
  const Value real = mask(x, axes);
  return real ? mil::select(real, x.value, fill) : x.value;
}

Value Site::filled(const Padded& x, const Ints& axes, double fill) {
  return filled(x, axes, mil::like(x.value, fill));
}

}  // namespace coreml_ep::padding
