// Operators that add or remove a margin around a tensor.
#include "mil/ops/tensor.h"
#include "onnx/choice.h"
#include "onnx/vocabulary.h"

namespace coreml_ep::onnx {
namespace {

enum class Mode : uint8_t { constant, reflect, edge, wrap };

// `amounts` has before and after for each axis in turn. The negative ones are cut off and become 0.
Value crop(Value x, Ints& amounts) {
  Ints begin(x.rank(), 0), end = x.shape();
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    const int64_t size = x.dim(axis);
    int64_t &before = amounts[2 * axis], &after = amounts[2 * axis + 1];
    if (std::max(before, after) > mil::kMaxElements || std::min(before, after) < -mil::kMaxElements ||
        size + before + after < 0) {
      fail("cannot pad axis ", axis, " of ", x.shape(), " by ", before, " and ", after);
    }
    const int64_t padded = size + before + after;
    begin[axis] = std::clamp<int64_t>(-before, 0, size);
    end[axis] = std::clamp(size + after, begin[axis], size);
    before = std::clamp<int64_t>(before, 0, padded);
    after = padded - before - (end[axis] - begin[axis]);
  }
  return mil::slice_by_index(x, begin, end, Ints(x.rank(), 1));
}

// MIL's pad takes its filling as a float literal. Any other is chosen through a mask.
Value pad_with(Value x, const Ints& amounts, Value filling) {
  const std::optional<double> known = filling.scalar();
  if (known && (mil::is_float(x.dtype()) || std::abs(*known) <= 0x1p24)) {
    return mil::pad(x, amounts, "constant", *known);
  }
  const Value ones = mil::full(x.builder().scalar(DType::fp32, 1), x.shape());
  const Value inside = mil::cast(mil::pad(ones, amounts, "constant", 0.0), DType::boolean);
  return mil::select(inside, mil::pad(x, amounts, "constant", 0.0), mil::reshape(filling, {}));
}

// Continues one axis periodically, however far.
Value repeat_along(Value x, int64_t axis, int64_t before, int64_t after, bool mirrored) {
  const int64_t size = x.dim(axis), count = before + size + after;
  const int64_t period = mirrored ? std::max<int64_t>(2 * size - 2, 1) : size;
  const auto fill = [=](std::byte* out) {
    for (int64_t i = 0; i < count; ++i) {
      const int64_t phase = ((i - before) % period + period) % period;
      reinterpret_cast<int64_t*>(out)[i] = phase < size ? phase : period - phase;
    }
  };
  const mil::Type type{DType::int64, {count}};
  return mil::gather(x, x.builder().generated(type, mil::Key("periodic pad", size, before, period), fill),
                     axis);
}

Value pad_from_itself(Value x, Ints amounts, Mode mode) {
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    int64_t &before = amounts[2 * axis], &after = amounts[2 * axis + 1];
    const int64_t reach = std::max(before, after);
    if (reach == 0) continue;
    if (x.dim(axis) == 0) fail("axis ", axis, " of ", x.shape(), " has no element to pad with");
    if (mode == Mode::wrap || (mode == Mode::reflect && reach >= x.dim(axis))) {
      x = repeat_along(x, axis, before, after, mode == Mode::reflect);
      before = after = 0;
    }
  }
  return mil::pad(x, amounts, mode == Mode::edge ? "replicate" : "reflect", 0.0);
}

Emitter pad(Node& node) {
  const Mode mode = choice<Mode>(node, "mode", {"constant", "reflect", "edge", "wrap"});
  const IntsArgument given_pads(node, node.opset() < 2 ? "paddings" : "pads", 1);
  const float value = node.real("value", 0);
  node.needs_value(3);
  return [=](Builder&, Inputs in) {
    const int64_t rank = in[0].rank();
    const Ints pads = given_pads(in), axes = in[3] ? in[3].ints() : mil::iota(0, rank);
    if (pads.size() != 2 * axes.size()) fail("the pads ", pads, " are not two for each of the axes ", axes);
    Ints amounts(2 * rank, 0);
    for (size_t i = 0; i < axes.size(); ++i) {
      const int64_t axis =
          mil::wrap_axis(axes[i], rank);  // of repeated ones the last counts, as in ONNX Runtime
      amounts[2 * axis] = pads[i];
      amounts[2 * axis + 1] = pads[axes.size() + i];
    }
    const Value x = crop(in[0], amounts);
    if (mode != Mode::constant) return pad_from_itself(x, amounts, mode);
    return pad_with(x, amounts, in[2] && in[2].count() > 0 ? in[2] : mil::like(x, value));
  };
}

// An odd difference goes to the end of the axis.
Emitter center_crop_pad(Node& node) {
  const Ints given_axes = node.ints("axes");
  node.needs_value(1);
  return [=](Builder&, Inputs in) {
    const int64_t rank = in[0].rank();
    const Ints sizes = in[1].ints(),
               axes = given_axes.empty() ? mil::iota(0, rank) : distinct_axes(given_axes, rank);
    if (sizes.size() != axes.size() || std::ranges::any_of(sizes, [](int64_t size) { return size < 0; })) {
      fail("cannot give the axes ", axes, " the sizes ", sizes);
    }
    Ints amounts(2 * rank, 0);
    for (size_t i = 0; i < axes.size(); ++i) {
      const int64_t growth = sizes[i] - in[0].dim(axes[i]);
      amounts[2 * axes[i]] = growth / 2;
      amounts[2 * axes[i] + 1] = growth - growth / 2;
    }
    const Value x = crop(in[0], amounts);
    return mil::pad(x, amounts, "constant", 0.0);
  };
}

const Operators kOperators{
    {"CenterCropPad", center_crop_pad},
    {"Pad", pad},
};

}  // namespace
}  // namespace coreml_ep::onnx
