#include "onnx/ops/integer_resize.h"

#include <array>
#include <cmath>

#include "mil/ops/elementwise.h"
#include "mil/ops/tensor.h"

namespace coreml_ep::onnx {
namespace {

constexpr float kFixedOne = 1024;

// The elements on one side of each output element, and their weights.
struct Neighbours {
  Value indices, weights;
};

std::array<Neighbours, 2> neighbours_along(Value x, const ResizedAxis& resized, bool fixed_point) {
  const auto last = static_cast<int32_t>(x.dim(resized.axis) - 1);
  const float one = fixed_point ? kFixedOne : 1;
  std::array<std::vector<int32_t>, 2> indices;
  std::array<std::vector<float>, 2> weights;
  for (const float source : resized.sources) {
    const float inside = std::fmin(std::fmax(source, 0.0F), static_cast<float>(last));
    const float position = fixed_point ? std::trunc(inside * one) : inside;
    const int32_t before = std::min(static_cast<int32_t>(inside), last), after = std::min(before + 1, last);
    indices[0].push_back(before);
    indices[1].push_back(after);
    weights[0].push_back(before == after ? one / 2 : static_cast<float>(after) * one - position);
    weights[1].push_back(before == after ? one / 2 : position - static_cast<float>(before) * one);
  }
  Builder& b = x.builder();
  const Shape shape{std::ssize(resized.sources)};
  const auto side = [&](size_t i) {
    return Neighbours{
        b.constant({DType::int32, shape}, indices[i].data()),
        mil::along_axis(mil::cast(b.floats(shape, weights[i]), x.dtype()), resized.axis, x.rank())};
  };
  return {side(0), side(1)};
}

}  // namespace

Value resize_integers(Value x, std::span<const ResizedAxis> axes, bool fixed_point) {
  const Value wide = mil::cast(x, fixed_point ? DType::int32 : DType::fp32);
  // The corners of the cell around each output element. The innermost axis alternates fastest.
  struct Corner {
    Value elements, weight;
  };
  std::vector<Corner> corners{{wide, mil::like(wide, 1)}};
  for (const ResizedAxis& resized : axes) {
    std::vector<Corner> doubled;
    for (const Neighbours& side : neighbours_along(wide, resized, fixed_point)) {
      for (const Corner& corner : corners) {
        doubled.push_back(
            {mil::gather(corner.elements, side.indices, resized.axis), corner.weight * side.weights});
      }
    }
    corners = std::move(doubled);
  }
  Value sum;
  for (const auto& [elements, weight] : corners) sum = sum ? sum + elements * weight : elements * weight;
  return mil::cast(fixed_point ? sum / (kFixedOne * kFixedOne) : sum, x.dtype());
}

}  // namespace coreml_ep::onnx
