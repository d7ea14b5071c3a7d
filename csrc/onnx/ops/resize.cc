// Resize and Upsample. Every mode is separable, so each axis is resampled in turn through a table.
// Coordinates are computed in fp32, as ONNX Runtime computes them, so that ties fall the same way.
#include <cmath>

#include "mil/ops/convolution.h"
#include "mil/ops/elementwise.h"
#include "mil/ops/interpolation.h"
#include "mil/ops/tensor.h"
#include "onnx/choice.h"
#include "onnx/ops/antialiased_integers.h"
#include "onnx/ops/integer_resize.h"

namespace coreml_ep::onnx {
namespace {

// Each is in the order of the names that `read_method` lists.
enum class Filter : uint8_t { nearest, linear, cubic };
enum class Mapping : uint8_t {
  half_pixel,
  symmetric,
  pytorch,
  align_corners,
  asymmetric,
  tf_half_pixel,
  crop
};
enum class Rounding : uint8_t { half_down, half_up, floor, ceil, before_opset_11 };
enum class Aspect : uint8_t { stretch, not_larger, not_smaller };

struct Method {
  Filter filter;
  Mapping mapping;
  Rounding rounding;
  bool antialias, exclude_outside;
  float cubic_a, extrapolation;
};

struct AxisChange {
  int64_t axis, from, to;
  float scale = 1, start = 0, end = 1;  // the last two bound the crop

  bool changes() const { return from != to || scale != 1 || start != 0 || end != 1; }
};

Method read_method(Node& node) {
  const bool old = node.opset() < 11;
  return {
      choice<Filter>(node, "mode", {"nearest", "linear|bilinear", "cubic"}),
      old ? Mapping::asymmetric
          : choice<Mapping>(node, "coordinate_transformation_mode",
                            {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners",
                             "asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize"}),
      old ? Rounding::before_opset_11
          : choice<Rounding>(node, "nearest_mode",
                             {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"}),
      node.flag("antialias"),
      node.flag("exclude_outside"),
      node.real("cubic_coeff_a", -0.75F),
      node.real("extrapolation_value", 0),
  };
}

// Where an output element lies in the input.
float source_of(Mapping mapping, const AxisChange& c, int64_t index) {
  const auto x = static_cast<float>(index), from = static_cast<float>(c.from), to = static_cast<float>(c.to);
  const float centred = (x + 0.5F) / c.scale;
  switch (mapping) {
    case Mapping::half_pixel:
      return centred - 0.5F;
    case Mapping::symmetric:  // ONNX Runtime adds these in double precision
      return static_cast<float>(from / 2 * (1 - to / (c.scale * from)) + (x + 0.5) / c.scale - 0.5);
    case Mapping::pytorch:
      return c.to > 1 ? centred - 0.5F : 0;
    case Mapping::align_corners:
      return c.to > 1 ? x * (from - 1) / (to - 1) : 0;
    case Mapping::asymmetric:
      return x / c.scale;
    case Mapping::tf_half_pixel:
      return centred;
    case Mapping::crop:
      break;
  }
  if (c.to == 1) return 0.5F * (c.start + c.end) * (from - 1);
  return c.start * (from - 1) + x * (c.end - c.start) * (from - 1) / (to - 1);
}

int32_t clamped(double position, const AxisChange& c) {
  return static_cast<int32_t>(std::fmin(std::fmax(position, 0), static_cast<double>(c.from - 1)));
}

std::vector<int32_t> nearest_indices(const Method& m, const AxisChange& c) {
  Rounding rounding = m.rounding;
  if (rounding == Rounding::before_opset_11) rounding = c.scale < 1 ? Rounding::ceil : Rounding::floor;
  constexpr double kTie = 1e-6;  // a half that fp32 missed by this much is still a half
  std::vector<int32_t> indices(c.to);
  for (int64_t i = 0; i < c.to; ++i) {
    const double x = source_of(m.mapping, c, i);
    indices[i] = clamped(rounding == Rounding::half_down ? std::ceil(x - 0.5 - kTie)
                         : rounding == Rounding::half_up ? std::floor(x + 0.5 + kTie)
                         : rounding == Rounding::floor   ? std::floor(x)
                                                         : std::ceil(x),
                         c);
  }
  return indices;
}

// How often the indices repeat each element, or 0 if they do something else.
int64_t repeats(const std::vector<int32_t>& indices, const AxisChange& c) {
  if (c.to % c.from != 0) return 0;
  const int64_t factor = c.to / c.from;
  for (int64_t i = 0; i < c.to; ++i) {
    if (indices[i] != i / factor) return 0;
  }
  return factor;
}

// The distance between the indices if they rise evenly, or else 0.
int64_t spacing(const std::vector<int32_t>& indices) {
  const int64_t step = indices.size() > 1 ? indices[1] - indices[0] : 1;
  const auto uneven = [=](int32_t index, int32_t next) { return next - index != step; };
  return step > 0 && std::ranges::adjacent_find(indices, uneven) == indices.end() ? step : 0;
}

Value resize_nearest(Builder& b, Value x, const Method& m, const std::vector<AxisChange>& changes) {
  Ints factors(std::max<int64_t>(x.rank(), 2), 1);  // from the last axis
  const bool is_image = x.rank() >= 3 && mil::is_float(x.dtype());
  Ints begin(x.rank(), 0), stride(x.rank(), 1), end = x.shape();
  std::vector<std::pair<int64_t, Value>> gathers;
  for (const AxisChange& c : changes) {
    const std::vector<int32_t> indices = nearest_indices(m, c);
    const int64_t factor = repeats(indices, c), from_last = x.rank() - 1 - c.axis;
    if (factor == 1 || (factor > 1 && is_image && from_last < 2)) {
      factors[from_last] = factor;
    } else if (const int64_t step = spacing(indices)) {
      begin[c.axis] = indices.front();
      end[c.axis] = indices.back() + 1;
      stride[c.axis] = step;
    } else {
      gathers.emplace_back(c.axis, b.constant({DType::int32, {c.to}}, indices.data()));
    }
  }
  x = mil::slice_by_index(x, begin, end, stride);
  for (const auto& [axis, indices] : gathers) x = mil::gather(x, indices, axis);
  return factors[0] * factors[1] == 1 ? x : mil::upsample_nearest_neighbor(x, factors[1], factors[0]);
}

template <class Real>
Real filter_weight(const Method& m, Real distance) {
  const Real d = std::abs(distance), a = m.cubic_a;
  if (m.filter == Filter::linear) return std::max<Real>(1 - d, 0);
  if (d < 1) return ((a + 2) * d - (a + 3)) * d * d + 1;
  return d < 2 ? (((d - 5) * d + 8) * d - 4) * a : 0;
}

Value resample_axis(Builder& b, Value x, const Method& m, const AxisChange& c) {
  // Antialiasing widens the filter by the factor of shrinking.
  const double squeeze = m.antialias ? std::min(c.scale, 1.0F) : 1;
  const auto reach = static_cast<int64_t>(std::ceil((m.filter == Filter::cubic ? 2 : 1) / squeeze));
  const Shape shape{2 * reach, c.to};
  std::vector<int32_t> indices(mil::product(shape));
  std::vector<float> weights(indices.size());
  for (int64_t i = 0; i < c.to; ++i) {
    const double centre = source_of(m.mapping, c, i),
                 first = std::floor(centre) - static_cast<double>(reach - 1);
    double total = 0;
    for (int64_t t = 0; t < shape[0]; ++t) {
      const double position = first + static_cast<double>(t);
      const int32_t index = indices[t * c.to + i] = clamped(position, c);
      const double weight =
          m.exclude_outside && index != position ? 0 : filter_weight(m, (position - centre) * squeeze);
      weights[t * c.to + i] = static_cast<float>(weight);
      total += weight;
    }
    for (int64_t t = 0; total != 0 && t < shape[0]; ++t) weights[t * c.to + i] /= static_cast<float>(total);
  }
  return mil::interpolate(x, b.constant({DType::int32, shape}, indices.data()),
                          mil::cast(b.floats(shape, weights), x.dtype()), c.axis);
}

ResizedAxis sources_along(const Method& m, const AxisChange& c) {
  std::vector<float> sources(c.to);
  for (int64_t i = 0; i < c.to; ++i)
    sources[i] = c.changes() ? source_of(m.mapping, c, i) : static_cast<float>(i);
  return {c.axis, std::move(sources)};
}

// ONNX Runtime interpolates over the two axes of an image or the three of a volume, even if one keeps its
// size.
Value resize_integers_linearly(Value x, const Method& m, const std::vector<AxisChange>& changes) {
  const auto change_of = [&](int64_t axis) { return std::ranges::find(changes, axis, &AxisChange::axis); };
  const bool channels_last = x.rank() == 4 && change_of(1) != changes.end() && change_of(3) == changes.end();
  const int64_t end = x.rank() - (channels_last ? 1 : 0), begin = end - (x.rank() % 2 == 0 ? 2 : 3);
  std::vector<ResizedAxis> axes;
  for (int64_t axis = end - 1; axis >= 0; --axis) {
    const auto change = change_of(axis);
    if (change == changes.end() && axis < begin) continue;
    const AxisChange c = change == changes.end() ? AxisChange{axis, x.dim(axis), x.dim(axis)} : *change;
    axes.push_back(sources_along(m, c));
  }
  return resize_integers(x, axes,
                         /*fixed_point=*/channels_last && axes.size() == 2 && bits_of(x.dtype()) == 8);
}

// ONNX Runtime starts with the last axis, and leaves out one that keeps its size.
Value resize_integers_antialiased(Value x, const Method& m, std::vector<AxisChange> changes) {
  const AntialiasFilter filter{[&](float distance) { return filter_weight(m, distance); },
                               m.filter == Filter::cubic ? 2.0F : 1.0F, m.exclude_outside};
  std::ranges::sort(changes, std::greater(), &AxisChange::axis);
  for (const AxisChange& c : changes) {
    if (c.from != c.to) x = antialias_integers(x, sources_along(m, c), c.scale, filter);
  }
  return x;
}

Value resize_smoothly(Builder& b, Value x, const Method& m, const std::vector<AxisChange>& changes) {
  const DType dtype = x.dtype();
  if (!mil::is_float(dtype) && m.antialias) return resize_integers_antialiased(x, m, changes);
  if (!mil::is_float(dtype) && m.filter == Filter::linear) return resize_integers_linearly(x, m, changes);
  if (!mil::is_float(dtype)) x = mil::cast(x, DType::fp32);
  for (const AxisChange& c : changes) x = resample_axis(b, x, m, c);
  if (mil::is_float(dtype)) return x;
  // A cubic filter overshoots.
  if (dtype == DType::uint8) x = mil::clip(x, 0, 255);
  if (dtype == DType::int8) x = mil::clip(x, -128, 127);
  return mil::cast(mil::round(x), dtype);
}

Value extrapolate(Builder& b, Value x, const Method& m, const AxisChange& c) {
  std::vector<uint8_t> outside(c.to);
  for (int64_t i = 0; i < c.to; ++i) {
    const float source = source_of(m.mapping, c, i);
    outside[i] = source < 0 || source > static_cast<float>(c.from - 1);
  }
  if (std::ranges::count(outside, 1) == 0) return x;
  const Value mask = mil::along_axis(b.constant({DType::boolean, {c.to}}, outside.data()), c.axis, x.rank());
  return mil::select(mask, mil::like(x, m.extrapolation), x);
}

int64_t scaled_size(float size) {
  if (!(size >= 0 && size <= static_cast<float>(INT32_MAX))) fail("an axis cannot be resized to ", size);
  return static_cast<int64_t>(size);
}

void apply_scales(std::vector<AxisChange>& changes, const std::vector<double>& scales) {
  if (scales.size() != changes.size())
    fail("there are ", scales.size(), " scales for ", changes.size(), " axes");
  for (size_t i = 0; i < changes.size(); ++i) {
    if (!(scales[i] > 0)) fail("the scale ", scales[i], " is not positive");
    changes[i].scale = static_cast<float>(scales[i]);
    changes[i].to = scaled_size(changes[i].scale * static_cast<float>(changes[i].from));
  }
}

void apply_sizes(std::vector<AxisChange>& changes, const Ints& sizes, Aspect aspect) {
  if (sizes.size() != changes.size()) fail("the sizes ", sizes, " do not suit ", changes.size(), " axes");
  for (size_t i = 0; i < changes.size(); ++i) {
    AxisChange& c = changes[i];
    c.to = sizes[i];
    if (c.to < 0 || c.to > INT32_MAX || (c.from == 0 && c.to > 0))
      fail("an axis of ", c.from, " cannot be resized to ", c.to);
    if (c.from > 0) c.scale = static_cast<float>(c.to) / static_cast<float>(c.from);
  }
  if (aspect == Aspect::stretch) return;
  const auto [least, most] = std::ranges::minmax(changes, {}, &AxisChange::scale);
  for (AxisChange& c : changes) {
    c.scale = aspect == Aspect::not_larger ? least.scale : most.scale;
    c.to = scaled_size(std::round(c.scale * static_cast<float>(c.from)));
  }
}

Value apply(Builder& b, Value x, const Method& m, std::vector<AxisChange> changes) {
  Shape shape = x.shape();
  for (const AxisChange& c : changes) shape[c.axis] = c.to;
  if (mil::product(shape) == 0) return mil::full(mil::like(x, 0), shape);
  if (shape == x.shape() && m.mapping != Mapping::crop) return x;

  std::erase_if(changes, [](const AxisChange& c) { return !c.changes(); });
  // Inner axes cost the most per element, so they go while the tensor is at its smallest.
  std::ranges::sort(changes, {},
                    [](const AxisChange& c) { return c.to < c.from ? c.axis : 2 * mil::kMaxRank - c.axis; });
  x = m.filter == Filter::nearest ? resize_nearest(b, x, m, changes) : resize_smoothly(b, x, m, changes);
  for (const AxisChange& c : changes) {
    if (m.mapping == Mapping::crop) x = extrapolate(b, x, m, c);
  }
  return x;
}

bool has_elements(Value x) { return x && x.count() > 0; }

// The scales are an attribute before opset 9, and the second input before opset 11.
Emitter resize(Node& node) {
  const Method method = read_method(node);
  const auto aspect =
      choice<Aspect>(node, "keep_aspect_ratio_policy", {"stretch", "not_larger", "not_smaller"});
  const Ints axes = node.ints("axes");
  const auto fixed_scales = node.find<std::vector<float>>("scales");
  const size_t scales = node.opset() < 11 ? 1 : 2;
  if (method.mapping == Mapping::crop) node.needs_value(1);
  node.needs_value(scales);
  node.needs_value(3);
  return [=](Builder& b, Inputs in) {
    const Value x = in[0];
    std::vector<AxisChange> changes;
    for (int64_t given : axes.empty() ? mil::iota(0, x.rank()) : axes) {
      const int64_t axis = mil::wrap_axis(given, x.rank());
      if (std::ranges::count(changes, axis, &AxisChange::axis) > 0) fail("the axes ", axes, " repeat");
      changes.push_back({axis, x.dim(axis), x.dim(axis)});
    }
    if (fixed_scales) {
      apply_scales(changes, {fixed_scales->begin(), fixed_scales->end()});
    } else if (has_elements(in[scales]) == has_elements(in[3])) {
      fail("it needs either scales or sizes");
    } else if (has_elements(in[3])) {
      apply_sizes(changes, in[3].ints(), aspect);
    } else {
      apply_scales(changes, in[scales].reals());
    }
    if (method.mapping == Mapping::crop && has_elements(in[1])) {
      const std::vector<double> roi = in[1].reals();
      if (roi.size() != 2 * changes.size())
        fail("roi has ", roi.size(), " values for ", changes.size(), " axes");
      for (size_t i = 0; i < changes.size(); ++i) {
        changes[i].start = static_cast<float>(roi[i]);
        changes[i].end = static_cast<float>(roi[changes.size() + i]);
      }
    }
    return apply(b, x, method, changes);
  };
}

const Operators kOperators{{"Resize", resize}, {"Upsample", resize}};

}  // namespace
}  // namespace coreml_ep::onnx
