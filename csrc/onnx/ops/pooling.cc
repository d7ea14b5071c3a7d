// Pooling and unpooling. MIL's pools have no dilation, no indices and at most three axes, so other pools
// combine strided slices, one axis at a time.
#include <cfloat>
#include <cmath>
#include <numeric>

#include "mil/ops/convolution.h"
#include "mil/ops/reduction.h"
#include "mil/ops/tensor.h"
#include "onnx/ops/many_axes.h"

namespace coreml_ep::onnx {
namespace {

// A window whose padding includes the `overhang` by which its last position passes the end.
struct Pool : Window {
  Ints overhang;  // laid out as `pad` is
  Shape sizes;    // of the output
  Ints skipped;   // by axis, the elements before the first window
  Ints cut;       // by axis, the elements at the end that count as padding

  bool needs_slices() const { return dilations != Ints(axes(), 1) || axes() > kMaxWindowAxes; }
  Value without_skipped(Value x) const {
    for (size_t axis = 0; axis < axes(); ++axis)
      x = mil::slice(x, 2 + axis, skipped[axis], x.dim(2 + axis) - cut[axis]);
    return x;
  }
  bool empty() const { return mil::product(sizes) == 0; }
  Value empty_output(Value x, DType dtype) const {
    Shape shape = x.shape().first(2);
    shape.append(sizes);
    return mil::full(x.builder().scalar(dtype, 0), shape);
  }

  Value padded(Value x, size_t axis, double value) const {
    Ints amounts(2 * (axes() - axis), 0);
    std::copy_n(&pad[2 * axis], 2, amounts.begin());
    return pad_last_axes(x, amounts, value);
  }
  // What the k-th element of each window sees along an axis that is already padded.
  Value tap(Value x, size_t axis, int64_t k) const {
    const int64_t begin = k * dilations[axis];
    return mil::slice(x, 2 + axis, begin, begin + (sizes[axis] - 1) * strides[axis] + 1, strides[axis]);
  }
  // Whether a dilated window steps over all of x, and holds only padding.
  bool can_miss(Value x) const {
    for (size_t axis = 0; axis < axes(); ++axis) {
      for (int64_t start = -pad[2 * axis]; start < 0; start += strides[axis]) {
        if (start + mil::round_up(-start, dilations[axis]) >= x.dim(2 + axis) - skipped[axis]) return true;
      }
    }
    return false;
  }
  Value fold(Value x, const mil::Binary& combine, double identity) const {
    for (size_t axis = 0; axis < axes(); ++axis) {
      const Value source = padded(x, axis, identity);
      x = tap(source, axis, 0);
      for (int64_t k = 1; k < kernel[axis]; ++k) x = combine(x, tap(source, axis, k));
    }
    return x;
  }
};

class PoolAttributes : WindowAttributes {
 public:
  explicit PoolAttributes(Node& node)
      : WindowAttributes(node),
        ceil_mode_(node.flag("ceil_mode")),
        odd_first_(node.text("auto_pad", "") == "SAME_LOWER") {}

  // With `cuts_end`, no window reads what negative padding takes off the end.
  Pool pool(Value x, bool cuts_end = false) const {
    Pool p{as_written(x.shape(), kernel_shape())};
    p.overhang.resize(p.pad.size());
    for (size_t i = 0; i < p.axes(); ++i) {
      if (pads_to_same()) pad_to_same(p, i, x.dim(2 + i));
      const int64_t end = p.pad[2 * i] + x.dim(2 + i), room = end + p.pad[2 * i + 1] - p.extent(i);
      // As in ONNX Runtime, the division rounds towards zero, so a window may be a little too large.
      int64_t steps = room / p.strides[i];
      if (steps < -1) fail("a window of ", p.kernel, " is too large for ", x.type(), " with its padding");
      // ceil_mode adds no window that would start in the trailing padding.
      if (ceil_mode_ && room > 0) steps = mil::ceil_div(room, p.strides[i]);
      if (ceil_mode_ && steps * p.strides[i] >= end) --steps;
      p.skipped.push_back(std::max<int64_t>(-p.pad[2 * i], 0));
      const int64_t unread = std::max<int64_t>(-p.pad[2 * i + 1], 0);
      p.pad[2 * i] += p.skipped[i];
      p.pad[2 * i + 1] += unread;
      p.cut.push_back(cuts_end ? unread : 0);
      p.overhang[2 * i + 1] = std::max<int64_t>(steps * p.strides[i] - room - unread + p.cut[i], 0);
      p.pad[2 * i + 1] += p.overhang[2 * i + 1];
      p.sizes.push_back(steps + 1);
    }
    return p;
  }

 private:
  // ONNX Runtime pads as if there were no dilation, so a dilated pool is smaller than ONNX specifies. Its
  // padding is negative where the stride is longer than the kernel.
  void pad_to_same(Window& w, size_t axis, int64_t size) const {
    const int64_t total =
        (mil::ceil_div(size, w.strides[axis]) - 1) * w.strides[axis] + w.kernel[axis] - size;
    w.pad[2 * axis] = (odd_first_ ? total + 1 : total) / 2;
    w.pad[2 * axis + 1] = total - w.pad[2 * axis];
  }

  bool ceil_mode_, odd_first_;
};

// Each element's offset within its channel, as [1, 1, ...].
Value offsets_in_channel(Builder& b, const Shape& sizes, bool column_major) {
  Ints order = mil::iota(0, sizes.size());
  if (column_major) std::reverse(order.begin(), order.end());
  const Value offsets = mil::reshape(mil::arange(b, mil::product(sizes)), mil::permute(sizes, order));
  return mil::with_rank(mil::transpose(offsets, order), 2 + sizes.size());
}

// The last axis goes first and only a greater value or a NaN wins, so ties fall to the first in row-major
// order.
Outputs maxima_and_indices(Builder& b, Value x, const Pool& p, bool column_major) {
  const Shape sizes = spatial_sizes(x.shape());
  const bool can_miss = p.can_miss(x);
  Value index = p.without_skipped(offsets_in_channel(b, sizes, column_major));
  x = p.without_skipped(x);
  for (size_t axis = p.axes(); axis-- > 0;) {
    const Value values = p.padded(x, axis, -INFINITY), indices = p.padded(index, axis, -1);
    x = p.tap(values, axis, 0);
    index = p.tap(indices, axis, 0);
    for (int64_t k = 1; k < p.kernel[axis]; ++k) {
      const Value candidate = p.tap(values, axis, k);
      const Value better =
          mil::logical_and(mil::logical_not(mil::less_equal(candidate, x)), mil::equal(x, x));
      const Value wins = mil::logical_or(better, mil::less(index, mil::like(index, 0)));
      index = mil::select(wins, p.tap(indices, axis, k), index);
      x = mil::maximum(x, candidate);
    }
  }
  if (can_miss) {  // ONNX Runtime then gives the offset of the coordinates -1
    Shape stored = sizes;
    if (column_major) std::reverse(stored.begin(), stored.end());
    const Ints steps = mil::strides_of(stored);
    const auto nowhere = static_cast<double>(-std::reduce(steps.begin(), steps.end()));
    index = mil::select(mil::less(index, mil::like(index, 0)), mil::like(index, nowhere), index);
  }
  Shape channels = x.shape().first(2);
  channels.resize(x.rank(), 1);
  const Value channel = mil::reshape(mil::arange(b, mil::product(channels), DType::int64), channels);
  return {x, mil::cast(index, DType::int64) + channel * b.integer(mil::product(sizes))};
}

// What ONNX Runtime gives for a window without an element. It pools fp16 in fp32.
double lowest_of(DType dtype) {
  if (!mil::is_float(dtype)) return dtype == DType::int8 ? INT8_MIN : 0;
  return dtype == DType::fp64 ? -DBL_MAX : -FLT_MAX;
}

Emitter max_pool(Node& node) {
  const PoolAttributes attributes(node);
  const bool column_major = node.flag("storage_order"), wants_indices = node.has_output(1);
  return [=](Builder& b, Inputs in) {
    const Value x = mil::is_float(in[0].dtype()) ? in[0] : mil::cast(in[0], DType::fp32);
    const Pool p = attributes.pool(x);
    if (p.empty()) return Outputs{p.empty_output(x, in[0].dtype()), p.empty_output(x, DType::int64)};
    Outputs out = wants_indices ? maxima_and_indices(b, x, p, column_major)
                  : p.needs_slices()
                      ? Outputs(p.fold(p.without_skipped(x), mil::maximum, -INFINITY))
                      : Outputs(mil::max_pool(p.without_skipped(x), p.kernel, p.strides, p.pad));
    if (p.can_miss(x)) {
      const Value ones =
          mil::with_rank(mil::full(b.integer(1, DType::int32), spatial_sizes(x.shape())), x.rank());
      const Value seen = p.fold(p.without_skipped(ones), mil::maximum, 0);
      out[0] =
          mil::select(mil::equal(seen, mil::like(seen, 0)), mil::like(x, lowest_of(in[0].dtype())), out[0]);
    }
    out[0] = mil::cast(out[0], in[0].dtype());
    return out;
  };
}

// Where the mask hides an element of x. In ONNX Runtime, the mask of plane i starts at element
// (i * plane size) % (number of mask planes), and with several spatial axes a plane's first element is never
// hidden.
Value hidden_by(Value mask, Value x) {
  Builder& b = x.builder();
  const Shape sizes = spatial_sizes(x.shape());
  if (spatial_sizes(mask.shape()) != sizes || mask.count() == 0)
    fail("the mask ", mask.type(), " does not suit ", x.type());
  const int64_t plane = mil::product(sizes), mask_planes = mask.count() / plane;
  const Value flat = mil::reshape(mask, {mask.count()}), offsets = mil::arange(b, plane);
  Shape shape = x.shape();
  Value rows;
  if (plane % mask_planes == 0) {
    rows = mil::slice(flat, 0, 0, plane);
    shape[0] = shape[1] = 1;
  } else {
    const Value starts = mil::floor_mod(mil::arange(b, x.count() / plane, DType::int64) * b.integer(plane),
                                        b.integer(mask_planes));
    rows = mil::gather(flat, mil::unsqueeze(mil::cast(starts, DType::int32), 1) + offsets, 0);
  }
  Value hidden = mil::equal(rows, mil::like(rows, 0));
  if (sizes.size() > 1) hidden = mil::logical_and(hidden, mil::greater(offsets, mil::like(offsets, 0)));
  return mil::reshape(hidden, shape);
}

// Each row of a window ends at its first hidden element. NaN is skipped, and a window with nothing left gives
// the lowest finite float.
Emitter max_pool_with_mask(Node& node) {
  node.ignore("storage_order");  // it orders indices, which this pool does not give
  return [attributes = PoolAttributes(node)](Builder& b, Inputs in) {
    const Value x = in[0], lowest = mil::like(x, -FLT_MAX);
    Pool p = attributes.pool(x);
    if (p.empty() || x.count() == 0) return p.empty_output(x, x.dtype()) + lowest;

    // The places [kernel, windows] along the last axis. Padding repeats the nearest element, which changes
    // no maximum.
    const size_t last = p.axes() - 1;
    const Value starts = mil::arange(b, p.sizes[last]) * static_cast<double>(p.strides[last]) +
                         static_cast<double>(p.skipped[last] - p.pad[2 * last]);
    Value places = starts + mil::unsqueeze(mil::arange(b, p.kernel[last]), 1);
    places = mil::minimum(mil::maximum(places, mil::like(places, 0)), b.integer(x.dim(-1) - 1, DType::int32));

    const Value stops = mil::gather(mil::cast(hidden_by(in[1], x), x.dtype()), places, -1);
    const Value seen =
        mil::equal(mil::cumsum(stops, -2, /*exclusive=*/false, /*reverse=*/false), mil::like(x, 0));
    const Value taps = mil::gather(mil::select(mil::greater(x, lowest), x, lowest), places, -1);
    const Value rows = mil::reduce_max(mil::select(seen, taps, lowest), {-2}, /*keep_dims=*/false);
    if (last == 0) return rows;
    p.kernel[last] = p.strides[last] = 1;
    p.pad[2 * last] = p.pad[2 * last + 1] = p.skipped[last] = 0;
    return mil::max_pool(p.without_skipped(rows), p.kernel, p.strides, p.pad);
  };
}

// The mean over the whole window, with all padding as zeros.
Value window_mean(Value x, const Pool& p) {
  if (!p.needs_slices())
    return mil::avg_pool(x, p.kernel, p.strides, p.pad, /*exclude_padding_from_average=*/false);
  return p.fold(x / static_cast<double>(mil::product(p.kernel)), mil::add, 0);
}

Emitter average_pool(Node& node) {
  const PoolAttributes attributes(node);
  const bool count_padding = node.flag("count_include_pad");
  // ONNX Runtime's kernel for blocked channels takes the overhang for padding, and gives 0 / 0 for a window
  // of padding.
  const bool is_blocked = node.source().domain == "com.microsoft.nchwc";
  return [=](Builder&, Inputs in) {
    Value x = in[0];
    Pool p = attributes.pool(x, /*cuts_end=*/true);
    if (p.empty()) return p.empty_output(x, x.dtype());
    x = p.without_skipped(x);
    if (count_padding) {
      if (is_blocked || p.overhang == Ints(p.pad.size(), 0)) return window_mean(x, p);
      // The overhang does not count, so the padding that does count becomes data.
      for (size_t i = 0; i < p.pad.size(); ++i) p.pad[i] -= p.overhang[i];
      x = pad_last_axes(x, p.pad);
      p.pad = p.overhang;
    }
    if (!p.needs_slices())
      return mil::avg_pool(x, p.kernel, p.strides, p.pad, /*exclude_padding_from_average=*/true);
    const Value ones = mil::with_rank(mil::full(mil::like(x, 1), spatial_sizes(x.shape())), x.rank());
    return p.fold(x, mil::add, 0) / mil::maximum(p.fold(ones, mil::add, 0), mil::like(x, is_blocked ? 0 : 1));
  };
}

// The p-norm from a function that sums. Powers overflow fp16 early, so they are taken in fp32.
template <class Sum>
Value p_norm(Value x, double p, const Sum& sum) {
  const Value wide = mil::cast(x, DType::fp32);
  if (p == 1) return mil::cast(sum(mil::abs(wide)), x.dtype());
  if (p == 2) return mil::cast(mil::sqrt(sum(wide * wide)), x.dtype());
  const Value total = sum(mil::pow(mil::abs(wide), mil::like(wide, p)));
  return mil::cast(mil::pow(total, mil::like(wide, 1 / p)), x.dtype());
}

Emitter lp_pool(Node& node) {
  const PoolAttributes attributes(node);
  const auto p = static_cast<double>(node.integer("p", 2));
  return [=](Builder&, Inputs in) {
    const Pool pool = attributes.pool(in[0]);
    if (pool.empty()) return pool.empty_output(in[0], in[0].dtype());
    const auto taps = static_cast<double>(mil::product(pool.kernel));
    return p_norm(pool.without_skipped(in[0]), p,
                  [&](Value powers) { return window_mean(powers, pool) * taps; });
  };
}

Value over_space(const mil::Reduce& reduce, Value x) {
  return reduce(x, mil::iota(2, 2 + spatial_sizes(x.shape()).size()), /*keep_dims=*/true);
}

template <const mil::Reduce& kReduce>
Emitter global_pool(Node&) {
  return [](Builder&, Inputs in) { return over_space(kReduce, in[0]); };
}

Emitter global_lp_pool(Node& node) {
  const auto p = static_cast<double>(node.integer("p", 2));
  return [=](Builder&, Inputs in) {
    return p_norm(in[0], p, [](Value powers) { return over_space(mil::reduce_sum, powers); });
  };
}

Emitter max_unpool(Node& node) {
  node.needs_value(2);
  return [attributes = WindowAttributes(node)](Builder&, Inputs in) {
    const Value x = in[0];
    if (in[1].shape() != x.shape()) fail("the indices ", in[1].type(), " do not match ", x.type());
    const Window w = attributes.as_written(x.shape(), attributes.kernel_shape());
    Shape shape = x.shape();
    for (size_t i = 0; i < w.axes(); ++i) {
      shape[2 + i] = (shape[2 + i] - 1) * w.strides[i] + w.kernel[i] - w.pad[2 * i] - w.pad[2 * i + 1];
    }
    if (in[2]) shape = in[2].ints();
    const Value zeros = mil::full(mil::like(x, 0), {mil::product(shape)});
    const Ints flat{x.count()};
    return mil::reshape(
        mil::scatter(zeros, mil::reshape(in[1], flat), mil::reshape(x, flat), /*axis=*/0, "update"), shape);
  };
}

const Operators kOperators{
    {"AveragePool", average_pool},
    {"GlobalAveragePool", global_pool<mil::reduce_mean>},
    {"GlobalLpPool", global_lp_pool},
    {"GlobalMaxPool", global_pool<mil::reduce_max>},
    {"LpPool", lp_pool},
    {"MaxPool", max_pool},
    {"MaxUnpool", max_unpool},
    {"com.microsoft.MaxpoolWithMask", max_pool_with_mask},
};

}  // namespace
}  // namespace coreml_ep::onnx
