// The normalisations. Those that standardise are all MIL's layer_norm over a suitable view of the input.
#include <cmath>

#include "mil/ops/convolution.h"
#include "mil/ops/reduction.h"
#include "mil/ops/tensor.h"
#include "mil/ops/wide.h"
#include "onnx/ops/window.h"

namespace coreml_ep::onnx {
namespace {

// Squares overflow fp16 from 256, so statistics are taken in fp32.
Value wide(Value x) { return mil::at_least_fp32(x); }

struct Moments {
  Value mean, variance;
};

Moments moments(Value x, const Ints& axes) {
  const Value mean = mil::reduce_mean(wide(x), axes, /*keep_dims=*/true), centred = wide(x) - mean;
  return {mean, mil::reduce_mean(centred * centred, axes, /*keep_dims=*/true)};
}

// A parameter with one value for each index of axis 1, in x's type and shaped to broadcast to it.
Value per_channel(Value parameter, Value x) {
  const int64_t channels = x.rank() > 1 ? x.dim(1) : 1;
  if (parameter.rank() == 0 || parameter.dim(0) != channels) {
    fail("a parameter of shape ", parameter.shape(), " does not suit the channels of ", x.type());
  }
  Shape shape = parameter.shape();
  shape.insert(0, 1);
  shape.resize(x.rank(), 1);
  return mil::reshape(mil::cast(parameter, x.dtype()), shape);
}

Value scale_channels(Value x, Value scale, Value bias) {
  return x * per_channel(scale, x) + per_channel(bias, x);
}

// Whether a factor is known to keep its precision in fp16.
bool fits_fp16(Value factor) {
  const auto fits = [](double x) { return x == 0 || (std::abs(x) >= 0x1p-14 && std::abs(x) <= 65504); };
  return factor.constant() && std::ranges::all_of(factor.reals(), fits);
}

Emitter batch_normalization(Node& node) {
  const double epsilon = node.real("epsilon", 1e-5F), momentum = node.real("momentum", 0.9F);
  // Before opset 14 a node trains if it has further outputs, and it may also give the batch's statistics.
  const bool training = node.flag("training_mode") || (node.opset() < 14 && node.output_count() > 1);
  const bool spatial = node.flag("spatial", /*otherwise=*/true);  // otherwise the parameters' shapes tell
  if (training && !spatial) node.refuse("it trains each position apart");
  if (!training && node.output_count() > 1) node.refuse("it has running statistics, but does not train");
  const bool shows_batch = node.has_output(3) || node.has_output(4);
  return [=](Builder&, Inputs in) {
    const Value x = in[0];
    const auto wide = [type = x.dtype() == DType::fp64 ? DType::fp64 : DType::fp32](Value v) {
      return mil::cast(v, type);
    };
    Moments m{wide(in[3]), wide(in[4])};
    Outputs out{Value()};
    if (training) {
      Ints axes = mil::iota(0, x.rank());
      if (axes.size() > 1) axes.erase(1);
      const auto [mean, variance] = moments(x, axes);
      m = {mil::reshape(mean, in[3].shape()), mil::reshape(variance, in[4].shape())};
      out.push_back(mil::cast(wide(in[3]) * momentum + m.mean * (1 - momentum), in[3].dtype()));
      out.push_back(mil::cast(wide(in[4]) * momentum + m.variance * (1 - momentum), in[4].dtype()));
      if (shows_batch) {
        out.push_back(mil::cast(m.mean, x.dtype()));
        // ONNX calls this one saved_var, but ONNX Runtime gives the inverse of the standard deviation.
        out.push_back(mil::cast(1 / mil::sqrt(m.variance + epsilon), x.dtype()));
      }
    }
    const Value scale = wide(in[1]) / mil::sqrt(m.variance + epsilon);
    if (x.dtype() == DType::fp16 && !fits_fp16(scale)) {
      const Value unit = mil::rsqrt(m.variance + epsilon);
      out[0] = scale_channels(scale_channels(x, unit, -m.mean * unit), in[1], in[2]);
    } else {
      out[0] = scale_channels(x, scale, wide(in[2]) - m.mean * scale);
    }
    return out;
  };
}

Emitter instance_normalization(Node& node) {
  const double epsilon = node.real("epsilon", 1e-5F);
  return [=](Builder&, Inputs in) {
    const Ints axes = mil::iota(2, 2 + spatial_sizes(in[0].shape()).size());
    return scale_channels(mil::layer_norm(in[0], {}, {}, axes, epsilon), in[1], in[2]);
  };
}

// Before opset 21 the scale and bias have one value per group.
Emitter group_normalization(Node& node) {
  const double epsilon = node.real("epsilon", 1e-5F);
  const auto groups = node.require<int64_t>("num_groups");
  const bool per_group = node.opset() < 21;
  node.ignore("stash_type");
  return [=](Builder&, Inputs in) {
    const Value x = in[0];
    if (groups < 1 || x.dim(1) % groups != 0)
      fail("the channels of ", x.type(), " do not make ", groups, " groups");
    const Value grouped = mil::reshape(x, {x.dim(0), groups, mil::product(x.shape().from(1)) / groups});
    const Value y = mil::layer_norm(grouped, {}, {}, {2}, epsilon);
    const Value scaled = per_group ? y : mil::reshape(y, x.shape());
    // ONNX defines the operator by a function, in which a single value broadcasts.
    const auto each = [&](Value v) {
      return v.count() == 1 ? mil::full(mil::reshape(v, {}), {scaled.dim(1)}) : v;
    };
    return mil::reshape(scale_channels(scaled, each(in[1]), each(in[2])), x.shape());
  };
}

// A scale or bias in the shape that MIL's norms take, or null if it varies along an axis before `axis`.
Value over_last_axes(Value parameter, Value x, int64_t axis) {
  if (!parameter) return {};
  if (mil::broadcast(parameter.shape(), x.shape()) != x.shape()) {
    fail("a parameter of shape ", parameter.shape(), " does not broadcast to ", x.type());
  }
  const Shape last = mil::with_rank(parameter, x.rank()).shape().from(axis);
  if (mil::product(last) != parameter.count() || parameter.dtype() != x.dtype()) return {};
  return mil::broadcast_to(mil::reshape(parameter, last), x.shape().from(axis));
}

Emitter layer_normalization(Node& node) {
  const double epsilon = node.real("epsilon", 1e-5F);
  const int64_t axis = node.integer("axis", -1);
  const bool wants_moments = node.has_output(1) || node.has_output(2);
  const DType statistics = wants_moments ? node.output_type(node.has_output(1) ? 1 : 2) : DType::fp32;
  node.ignore("stash_type");
  return [=](Builder&, Inputs in) -> Outputs {
    const Value x = in[0];
    const Ints axes = mil::iota(mil::wrap_axis(axis, x.rank()), x.rank());
    const Value gamma = over_last_axes(in[1], x, axes[0]), beta = over_last_axes(in[2], x, axes[0]);
    Value y = mil::layer_norm(x, gamma, gamma ? beta : Value(), axes, epsilon);
    if (!gamma) y = mil::cast(y, in[1].dtype()) * in[1];
    if (in[2] && !(gamma && beta)) y = y + in[2];
    if (!wants_moments) return y;
    const Moments m = moments(x, axes);
    return {y, mil::cast(m.mean, statistics), mil::cast(mil::rsqrt(m.variance + epsilon), statistics)};
  };
}

Emitter rms_normalization(Node& node) {
  const double epsilon = node.real("epsilon", 1e-5F);
  const int64_t axis = node.integer("axis", -1);
  node.ignore("stash_type");
  return [=](Builder&, Inputs in) {
    const Value x = in[0];
    const Ints axes = mil::iota(mil::wrap_axis(axis, x.rank()), x.rank());
    const Value gamma = over_last_axes(in[1], x, axes[0]), y = mil::rms_norm(x, gamma, axes, epsilon);
    return gamma ? y : mil::cast(y, in[1].dtype()) * in[1];
  };
}

Emitter lp_normalization(Node& node) {
  const int64_t axis = node.integer("axis", -1), p = node.integer("p", 2);
  if (p != 1 && p != 2) node.refuse("its p is neither 1 nor 2");
  return [=](Builder&, Inputs in) {
    const Value x = wide(in[0]),
                sum = mil::reduce_sum(p == 1 ? mil::abs(x) : x * x, {axis}, /*keep_dims=*/true);
    const Value norm = p == 1 ? sum : mil::sqrt(sum);
    // A vector of zeros stays as it is.
    return mil::cast(x / mil::select(mil::equal(norm, mil::like(x, 0)), mil::like(x, 1), norm),
                     in[0].dtype());
  };
}

Emitter mean_variance_normalization(Node& node) {
  const Ints given_axes =
      node.find<Ints>("axes").value_or(node.flag("across_channels") ? Ints{0, 1, 2, 3} : Ints{0, 2, 3});
  const bool scales = node.flag("normalize_variance", /*otherwise=*/true);  // both are before opset 9
  const auto epsilon = node.find<float>("epsilon");
  return [=](Builder&, Inputs in) {
    // The default axes are an image's. As in ONNX Runtime, those that the input lacks are skipped.
    const int64_t rank = in[0].rank();
    Ints axes;
    for (const int64_t given : given_axes) {
      if (given < -rank || given >= rank) continue;
      if (const int64_t axis = mil::wrap_axis(given, rank); !axes.contains(axis)) axes.push_back(axis);
    }
    if (axes.empty()) fail(in[0].type(), " has none of the axes ", given_axes);
    const Moments m = moments(in[0], axes);
    const Value centred = wide(in[0]) - m.mean;
    if (!scales) return mil::cast(centred, in[0].dtype());
    // Without an epsilon, ONNX Runtime adds none, and ONNX gives zeros where all elements are equal.
    const Value spread = mil::sqrt(m.variance), flat = mil::equal(spread, mil::like(spread, 0));
    const Value divisor = epsilon ? spread + *epsilon : mil::select(flat, mil::like(spread, 1), spread);
    return mil::cast(centred / divisor, in[0].dtype());
  };
}

// The mean square of neighbouring channels is a pool that takes the channels for an image's rows.
Emitter local_response_normalization(Node& node) {
  const double alpha = node.real("alpha", 1e-4F), beta = node.real("beta", 0.75F),
               bias = node.real("bias", 1);
  const auto size = node.require<int64_t>("size");
  return [=](Builder&, Inputs in) {
    if (in[0].count() == 0) return in[0];
    const Value x = wide(in[0]);
    const Value squares =
        mil::reshape(x * x, {x.dim(0), 1, x.dim(1), mil::product(spatial_sizes(x.shape()))});
    const Value mean = mil::avg_pool(squares, {size, 1}, {1, 1}, {(size - 1) / 2, size / 2, 0, 0},
                                     /*exclude_padding_from_average=*/false);
    const Value base = mil::reshape(mean, x.shape()) * alpha + bias;
    // Nearly every model has this exponent, and two roots cost far less than a power.
    const Value factor =
        beta == 0.75 ? mil::rsqrt(base) * mil::sqrt(mil::rsqrt(base)) : mil::pow(base, mil::like(x, -beta));
    return mil::cast(x * factor, in[0].dtype());
  };
}

const Operators kOperators{
    {"BatchNormalization", batch_normalization},
    {"GroupNormalization", group_normalization},
    {"InstanceNormalization", instance_normalization},
    {"LRN", local_response_normalization},
    {"LayerNormalization", layer_normalization},
    {"LpNormalization", lp_normalization},
    {"MeanVarianceNormalization", mean_variance_normalization},
    {"RMSNormalization", rms_normalization},
};

}  // namespace
}  // namespace coreml_ep::onnx
