#include "onnx/ops/antialiased_integers.h"

#include <cmath>

#include "mil/ops/reduction.h"
#include "mil/ops/tensor.h"

namespace coreml_ep::onnx {
namespace {

constexpr float kFixedOne = 1 << 22;  // a byte times this leaves int32 room for a cubic filter's overshoot

// The weights of adjacent input elements.
struct Footprint {
  int64_t first;
  std::vector<float> weights;
};

Footprint footprint_at(float source, int64_t size, float stretch, const AntialiasFilter& filter) {
  const float reach = filter.reach * stretch, limit = static_cast<float>(size) + reach;
  const float centre = std::fmin(std::fmax(source + 0.5F, -reach), limit);  // a crop may lie anywhere
  const auto begin = static_cast<int64_t>(std::floor(centre - reach + 0.5F));
  const auto end = static_cast<int64_t>(std::floor(centre + reach + 0.5F));
  const auto inside = [&](int64_t i) { return std::clamp<int64_t>(i, 0, size - 1); };
  const auto weight_at = [&](int64_t i) {
    if (filter.exclude_outside && i != inside(i)) return 0.0F;
    return filter.weight((static_cast<float>(i) - centre + 0.5F) * (1 / stretch));
  };
  Footprint result{inside(begin), {}};
  for (int64_t i = result.first; i <= inside(end - 1); ++i) result.weights.push_back(weight_at(i));
  float total = 0;
  for (int64_t i = begin; i < end; ++i) {
    total += weight_at(i);
    if (i != inside(i)) result.weights[inside(i) - result.first] += weight_at(i);
  }
  for (float& weight : result.weights) weight *= total == 0 ? 1 : 1 / total;
  return result;
}

// Both are [taps, outputs]. A footprint with fewer taps ends in weights of 0.
struct Taps {
  Value indices, weights;
};

Taps taps_of(Builder& b, const std::vector<Footprint>& footprints, bool fixed_point) {
  size_t count = 1;
  for (const Footprint& each : footprints) count = std::max(count, each.weights.size());
  const Shape shape{static_cast<int64_t>(count), std::ssize(footprints)};
  std::vector<int32_t> indices(mil::product(shape));
  std::vector<float> weights(indices.size());
  for (size_t i = 0; i < footprints.size(); ++i) {
    for (size_t tap = 0; tap < footprints[i].weights.size(); ++tap) {
      const float weight = footprints[i].weights[tap];
      indices[tap * footprints.size() + i] = static_cast<int32_t>(footprints[i].first + tap);
      weights[tap * footprints.size() + i] = fixed_point ? std::round(weight * kFixedOne) : weight;
    }
  }
  return {b.constant({DType::int32, shape}, indices.data()),
          mil::cast(b.floats(shape, weights), fixed_point ? DType::int32 : DType::fp32)};
}

// ONNX Runtime saturates to the range of uint8, also for int8.
Value sum_in_fixed_point(Value terms) {
  const Value sum = mil::reduce_sum(terms, {0}, /*keep_dims=*/false) + kFixedOne / 2;
  const Value inside = mil::minimum(mil::maximum(sum, like(sum, 0)), like(sum, 255.0 * kFixedOne));
  return mil::floor_div(inside, like(sum, kFixedOne));
}

// A running sum adds the terms in order. Halves round away from zero.
Value sum_in_fp32(Value terms) {
  const Value sums = mil::cumsum(terms, 0, /*exclusive=*/false, /*reverse=*/false);
  const Value sum = squeeze(slice(sums, 0, terms.dim(0) - 1, terms.dim(0)), 0);
  const Value whole = mil::cast(sum, DType::int32);
  return whole + mil::cast((sum - mil::cast(whole, DType::fp32)) * 2, DType::int32);
}

}  // namespace

Value antialias_integers(Value x, const ResizedAxis& resized, float scale, const AntialiasFilter& filter) {
  std::vector<Footprint> footprints;
  footprints.reserve(resized.sources.size());
  for (const float source : resized.sources)
    footprints.push_back(footprint_at(source, x.dim(resized.axis), std::max(1 / scale, 1.0F), filter));
  const bool fixed_point = bits_of(x.dtype()) == 8;
  const auto [indices, weights] = taps_of(x.builder(), footprints, fixed_point);

  // With the axis in front, each tap copies whole rows.
  const Value front = move_axis(x, resized.axis, 0);
  const Value rows = mil::gather(mil::reshape(front, {front.dim(0), x.count() / front.dim(0)}), indices, 0);
  const Value terms = mil::cast(rows, weights.dtype()) * unsqueeze(weights, 2);
  const Value sums = fixed_point ? sum_in_fixed_point(terms) : sum_in_fp32(terms);
  Shape shape = front.shape();
  shape[0] = sums.dim(0);
  return move_axis(mil::reshape(mil::cast(sums, x.dtype()), shape), 0, resized.axis);
}

}  // namespace coreml_ep::onnx
