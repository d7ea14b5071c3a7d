// Operators that read an image at computed coordinates. The image becomes one row of channels per pixel,
// and each sample a weighted sum of rows. Coordinates are fp32, or fp64 for doubles.
#include "mil/ops/convolution.h"
#include "mil/ops/interpolation.h"
#include "mil/ops/linear.h"
#include "mil/ops/reduction.h"
#include "mil/ops/regions.h"
#include "mil/ops/tensor.h"
#include "mil/ops/wide.h"
#include "onnx/choice.h"
#include "onnx/ops/window.h"
#include "onnx/vocabulary.h"

namespace coreml_ep::onnx {
namespace {

enum class Filter : uint8_t { linear, nearest, cubic };
enum class Edge : uint8_t { zeros, border, reflection };

// The pixels that each point reads, and their weights. All are [taps, points...].
struct Taps {
  Value index, weight;
  Value
      is_inside;  // null if every tap is. The others read zeros, since a weight of 0 would let a NaN through.
};

Value between(Value x, double low, double high) {
  return mil::minimum(mil::maximum(x, mil::like(x, low)), mil::like(x, high));
}

Value merge_first_axes(Value x) {
  Shape shape = x.shape().from(1);
  shape[0] *= x.dim(0);
  return mil::reshape(x, shape);
}

// Of a tap at the distance d.
Value cubic_weight(Value d) {
  constexpr double kA = -0.75;
  return mil::select(mil::less(d, mil::like(d, 1)), (d * (kA + 2) - (kA + 3)) * d * d + 1,
                     (((d - 5) * d + 8) * d - 4) * kA);
}

// The taps around `coordinates` on an axis of `size` pixels. With `aligned`, a reflection turns at the
// centre of the outermost pixel, and otherwise at its rim.
Taps taps_around(Value coordinates, int64_t size, Filter filter, Edge edge, bool aligned = false) {
  const Value at = mil::unsqueeze(coordinates, 0);
  const int64_t count = filter == Filter::nearest ? 1 : filter == Filter::linear ? 2 : 4;
  const Value steps = mil::along_axis(mil::arange(at.builder(), count, at.dtype()), 0, at.rank());
  const Value whole = mil::floor(at), offsets = steps - (count == 4 ? 1 : 0);
  Value position = filter == Filter::nearest ? mil::round(at) : whole + offsets;
  const Value distance = mil::abs(offsets - (at - whole));  // far out, the positions round to one number
  Value weight = filter == Filter::nearest  ? mil::full(mil::like(at, 1), at.shape())
                 : filter == Filter::linear ? 1 - distance
                                            : cubic_weight(distance);

  const auto last = static_cast<double>(size - 1);
  if (edge == Edge::reflection && size > 1) {
    const Value phase = mil::floor_mod(position, mil::like(at, aligned ? 2 * last : 2 * last + 2));
    position = mil::minimum(phase, (aligned ? 2 * last : 2 * last + 1) - phase);
  }
  const Value inside = between(position, 0, last);
  const Value is_inside = edge == Edge::zeros ? mil::equal(inside, position) : Value();
  if (is_inside) weight = mil::select(is_inside, weight, mil::like(at, 0));
  // A coordinate that is not a number becomes an arbitrary integer, so the index is bounded again.
  return {between(mil::cast(inside, DType::int32), 0, last), weight, is_inside};
}

// One tap of weight 1 that chooses an image of the batch. `images` is int32 and broadcasts to the points.
Taps taps_on(Value images) {
  const Value index = mil::unsqueeze(images, 0);
  return {index, mil::full(index.builder().scalar(DType::fp32, 1), index.shape())};
}

// Every pairing of the taps so far with those on the next axis, which has `size` pixels.
Taps nest(const Taps& outer, const Taps& inner, int64_t size) {
  const Value index = mil::unsqueeze(outer.index, 1) * static_cast<double>(size) + inner.index;
  Value is_inside = inner.is_inside;
  if (outer.is_inside) is_inside = mil::logical_and(mil::unsqueeze(outer.is_inside, 1), is_inside);
  return {merge_first_axes(index),
          merge_first_axes(mil::unsqueeze(mil::cast(outer.weight, inner.weight.dtype()), 1) * inner.weight),
          is_inside ? merge_first_axes(mil::broadcast_to(is_inside, index.shape())) : is_inside};
}

Value pixel_rows(Value x) {
  const int64_t pixels = mil::product(spatial_sizes(x.shape()));
  if (x.dim(0) * pixels >= INT32_MAX) fail(x.type(), " has too many pixels to sample");
  const Value planes = mil::reshape(x, {x.dim(0), x.dim(1), pixels});
  return mil::reshape(mil::transpose(planes, {0, 2, 1}), {x.dim(0) * pixels, x.dim(1)});
}

// [points, C], with the points flattened.
Value sample(Value x, const Taps& taps) {
  const Shape table{taps.index.dim(0), mil::product(taps.index.shape().from(1))};
  const Value weights = mil::cast(mil::reshape(taps.weight, table), x.dtype());
  Value rows = pixel_rows(x), index = taps.index;
  if (taps.is_inside) {
    index = mil::select(taps.is_inside, index, x.builder().integer(rows.dim(0), DType::int32));
    rows = mil::pad(rows, {0, 1, 0, 0}, "constant", 0.0);
  }
  return mil::interpolate(rows, mil::reshape(index, table), weights, 0);
}

// From [batch * pixels, C] to [batch, C, sizes...].
Value to_planes(Value rows, int64_t batch, const Shape& sizes) {
  Shape shape{batch, rows.dim(1)};
  shape.append(sizes);
  return mil::reshape(mil::transpose(mil::reshape(rows, {batch, mil::product(sizes), shape[1]}), {0, 2, 1}),
                      shape);
}

Value component(Value x, int64_t axis, int64_t index) {
  return mil::squeeze(mil::slice(x, axis, index, index + 1), axis);
}

// The last axis of the grid lists the coordinates innermost first, from -1 to 1.
Emitter grid_sample(Node& node) {
  const auto filter = choice<Filter>(node, "mode", {"linear|bilinear", "nearest", "cubic|bicubic"});
  const auto edge = choice<Edge>(node, "padding_mode", {"zeros", "border", "reflection"});
  const bool aligned = node.flag("align_corners");
  return [=](Builder& b, Inputs in) {
    const Value x = as_float(in[0]);
    const int64_t axes = x.rank() - 2, batch = x.dim(0);
    if (axes < 1 || in[1].rank() != x.rank() || in[1].dim(0) != batch || in[1].dim(-1) != axes) {
      fail("the grid ", in[1].type(), " does not suit ", x.type());
    }
    const Shape sizes = in[1].shape().from(1).first(axes);
    const Value grid = mil::reshape(mil::at_least_fp32(in[1]), {batch, mil::product(sizes), axes});
    Taps taps = taps_on(mil::unsqueeze(mil::arange(b, batch), 1));
    for (int64_t i = 0; i < axes; ++i) {
      const int64_t size = x.dim(2 + i);
      const Value unit = (component(grid, 2, axes - 1 - i) + 1) * 0.5;
      const double start = aligned ? 0 : -0.5;
      Value at = unit * static_cast<double>(aligned ? size - 1 : size) + start;
      // As in ONNX Runtime, a coordinate that no integer is near counts as the image's start.
      at = mil::select(mil::less(mil::abs(at), mil::like(at, 0x1p62)), at, mil::like(at, start));
      taps = nest(taps, taps_around(at, size, filter, edge, aligned), size);
    }
    return mil::cast(to_planes(sample(x, taps), batch, sizes), in[0].dtype());
  };
}

// The values start + i * step along one axis of a grid, flattened, in the type of `like`.
Value grid_axis(Value like, const Shape& sizes, int64_t axis, double start, double step) {
  const Value line = mil::arange(like.builder(), sizes[axis], like.dtype()) * step + start;
  return mil::reshape(mil::broadcast_to(mil::along_axis(line, axis, sizes.size()), sizes),
                      {mil::product(sizes)});
}

Emitter affine_grid(Node& node) {
  const bool aligned = node.flag("align_corners");
  node.needs_value(1);
  return [=](Builder&, Inputs in) {
    const Value theta = in[0];
    const Shape size = in[1].ints(), sizes = spatial_sizes(size);
    const auto axes = static_cast<int64_t>(sizes.size());
    if (theta.shape() != Shape{size[0], axes, axes + 1})
      fail("theta ", theta.type(), " does not suit ", size);
    Values columns;
    for (int64_t i = axes; i-- > 0;) {
      const double step = 2 / static_cast<double>(std::max<int64_t>(sizes[i] - aligned, 1));
      columns.push_back(mil::unsqueeze(
          grid_axis(mil::at_least_fp32(theta), sizes, i, aligned ? -1 : step / 2 - 1, step), 1));
    }
    const Value points = mil::cast(pad_last_axes(mil::concat(columns, 1), {0, 1}, 1), theta.dtype());
    Shape shape = sizes;
    shape.insert(0, size[0]);
    shape.push_back(axes);
    return mil::reshape(mil::matmul(points, theta, /*transpose_x=*/false, /*transpose_y=*/true), shape);
  };
}

struct RoiSettings {
  Shape bins;
  int64_t samples;  // on each axis of a bin
  double scale;
  bool half_pixel;
};

// The taps of all samples of each bin along one axis of the boxes: [taps, boxes, bins].
Taps bin_taps(Builder& b, Value boxes, const RoiSettings& s, int64_t axis, int64_t size) {
  const auto side = [&](int64_t i) {
    return mil::slice(boxes, 1, i, i + 1) * s.scale - (s.half_pixel ? 0.5 : 0);
  };
  const Value start = side(1 - axis), length = side(3 - axis) - start;
  const Value bin = (s.half_pixel ? length : mil::maximum(length, mil::like(length, 1))) /
                    static_cast<double>(s.bins[axis]);
  const Value within = (mil::arange(b, s.samples, boxes.dtype()) + 0.5) / static_cast<double>(s.samples);
  const Value at =
      start + bin * (mil::along_axis(within, 0, 3) + mil::arange(b, s.bins[axis], boxes.dtype()));

  const auto end = static_cast<double>(size);
  const Taps taps = taps_around(between(at, 0, end - 1), size, Filter::linear, Edge::border);
  const Value near_image = mil::cast(mil::equal(between(at, -1, end), at), at.dtype());
  return {merge_first_axes(taps.index), merge_first_axes(taps.weight * near_image)};
}

Value channels_last(Value x) { return mil::move_axis(mil::at_least_fp32(x), 1, -1); }

Emitter max_roi_pool(Node& node) {
  const Shape bins = node.require<Ints>("pooled_shape");
  const float scale = node.real("spatial_scale", 1);
  node.only_on_cpu("the size of its windows depends on the data");
  return [=](Builder&, Inputs in) {
    const Value rows = mil::max_roi_pool(channels_last(in[0]), mil::at_least_fp32(in[1]), bins, scale);
    return mil::cast(to_planes(rows, in[1].dim(0), bins), in[0].dtype());
  };
}

// TensorFlow's: a box is (top, left, bottom, right) as fractions, and its corners are the outermost samples.
Emitter crop_and_resize(Node& node) {
  const bool nearest = choice<bool>(node, "mode", {"bilinear", "nearest"});
  const float outside = node.real("extrapolation_value", 0);
  node.needs_value(3);
  return [=](Builder& b, Inputs in) {
    const Value x = in[0], boxes = mil::at_least_fp32(in[1]);
    const Shape sizes = in[3].ints();
    const int64_t count = in[2].count();
    if (x.rank() != 4 || boxes.shape() != Shape{count, 4} || sizes.size() != 2)
      fail("the boxes ", in[1].type(), " and the size ", sizes, " do not suit ", x.type(), " and ", count,
           " batch indices");
    Taps taps = taps_on(mil::reshape(in[2], {count, 1, 1}));
    Value inside = b.scalar(DType::boolean, 1);
    for (const int64_t axis : {0, 1}) {
      const int64_t size = x.dim(2 + axis), points = sizes[axis];
      const auto last = static_cast<double>(size - 1);
      const Value from = mil::slice(boxes, 1, axis, axis + 1), to = mil::slice(boxes, 1, axis + 2, axis + 3);
      Value at = (from + to) * 0.5 * last;
      if (points != 1) {
        const Value steps = mil::arange(b, points, boxes.dtype()),
                    gaps = mil::like(steps, static_cast<double>(points - 1));
        at = mil::select(mil::equal(steps, gaps), to * last,
                         from * last + steps * ((to - from) * last / gaps));
      }
      at = mil::unsqueeze(at, 2 - axis);
      inside = mil::logical_and(inside, mil::equal(between(at, 0, last), at));
      taps = nest(taps,
                  nearest ? taps_around(mil::floor(at + 0.5), size, Filter::nearest, Edge::border)
                          : taps_around(at, size, Filter::linear, Edge::border),
                  size);
    }
    return mil::select(mil::unsqueeze(inside, 1), to_planes(sample(x, taps), count, sizes),
                       mil::like(x, outside));
  };
}

Emitter roi_align(Node& node) {
  enum class Pooling : uint8_t { mean, max };
  const auto pooling = choice<Pooling>(node, "mode", {"avg", "max"});
  const RoiSettings settings{
      {node.integer("output_height", 1), node.integer("output_width", 1)},
      node.integer("sampling_ratio", 0),
      node.real("spatial_scale", 1),
      choice<bool>(node, "coordinate_transformation_mode", {"output_half_pixel", "half_pixel"})};
  if (settings.samples < 1)
    node.only_on_cpu("without a sampling_ratio, the number of samples depends on the data");
  return [=](Builder& b, Inputs in) {
    const Value x = in[0];
    const int64_t count = in[2].count();
    if (x.rank() != 4 || in[1].shape() != Shape{count, 4}) {
      fail("the boxes ", in[1].type(), " do not suit ", x.type(), " and ", count, " batch indices");
    }
    if (settings.samples < 1) {
      const Value rows = mil::adaptive_roi_align(
          channels_last(x), mil::at_least_fp32(in[1]), mil::cast(in[2], DType::int64), settings.bins,
          settings.scale, settings.half_pixel, pooling == Pooling::max);
      return mil::cast(to_planes(rows, count, settings.bins), x.dtype());
    }
    Taps taps = taps_on(mil::reshape(mil::cast(in[2], DType::int32), {count, 1, 1}));
    for (int64_t axis : {0, 1}) {
      const Taps line = bin_taps(b, mil::at_least_fp32(in[1]), settings, axis, x.dim(2 + axis));
      taps = nest(taps, {mil::unsqueeze(line.index, 3 - axis), mil::unsqueeze(line.weight, 3 - axis)},
                  x.dim(2 + axis));
    }
    if (pooling == Pooling::mean) {
      taps.weight = taps.weight / static_cast<double>(settings.samples * settings.samples);
      return to_planes(sample(x, taps), count, settings.bins);
    }
    // ONNX takes the maximum of the weighted corners, not of the interpolated samples.
    const Shape terms{taps.index.dim(0), count * mil::product(settings.bins), x.dim(1)};
    const Value corners = sample(x, {mil::unsqueeze(taps.index, 0), mil::unsqueeze(taps.weight, 0)});
    return to_planes(mil::reduce_max(mil::reshape(corners, terms), {0}, /*keep_dims=*/false), count,
                     settings.bins);
  };
}

// im2col at the shifted positions, and then a product with the weight.
Emitter deform_conv(Node& node) {
  const ConvAttributes attributes(node);
  const int64_t offset_groups = node.integer("offset_group", 1);
  return [=](Builder& b, Inputs in) {
    const Value x = in[0], weight = in[1];
    const Window w = attributes.window(x, weight);
    const Shape sizes = mil::window_output(spatial_sizes(x.shape()), w.kernel, w.strides, w.pad, w.dilations);
    const int64_t axes = x.rank() - 2, groups = attributes.groups, channels = x.dim(1),
                  filters = weight.dim(0);
    if (groups < 1 || offset_groups < 1 || channels % offset_groups != 0 || filters % groups != 0 ||
        weight.dim(1) * groups != channels) {
      fail("the weight ", weight.type(), " and its groups do not suit ", x.type());
    }
    const int64_t images = x.dim(0) * offset_groups, patch = mil::product(w.kernel),
                  pixels = mil::product(sizes);
    const Value offsets = mil::reshape(mil::at_least_fp32(in[2]), {images, patch, axes, pixels});

    Taps taps = taps_on(mil::along_axis(mil::arange(b, images), 0, 3));
    for (int64_t i = 0; i < axes; ++i) {
      const Value regular = mil::unsqueeze(grid_axis(offsets, w.kernel, i, 0, w.dilations[i]), 1) +
                            grid_axis(offsets, sizes, i, -w.pad[2 * i], w.strides[i]);
      const int64_t size = x.dim(2 + i);
      taps = nest(taps, taps_around(component(offsets, 2, i) + regular, size, Filter::linear, Edge::zeros),
                  size);
    }
    if (in[4]) taps.weight = taps.weight * mil::reshape(mil::at_least_fp32(in[4]), {images, patch, pixels});

    Shape grouped = x.shape();
    grouped[0] = images;
    grouped[1] = channels / offset_groups;
    const Value patches = to_planes(sample(mil::reshape(x, grouped), taps), images, {patch, pixels});
    const int64_t depth = weight.dim(1) * patch;
    const Value y = mil::dot(mil::reshape(weight, {groups, filters / groups, depth}),
                             mil::reshape(patches, {x.dim(0), groups, depth, pixels}));
    Shape shape{x.dim(0), filters};
    shape.append(sizes);
    return in[3] ? mil::reshape(y, shape) + mil::along_axis(in[3], 1, x.rank()) : mil::reshape(y, shape);
  };
}

const Operators kOperators{
    {"AffineGrid", affine_grid},
    {"DeformConv", deform_conv},
    {"GridSample", grid_sample},
    {"MaxRoiPool", max_roi_pool},
    {"RoiAlign", roi_align},
    {"com.microsoft.CropAndResize", crop_and_resize},
    {"com.microsoft.GridSample", grid_sample},
};

}  // namespace
}  // namespace coreml_ep::onnx
