#include "mil/weight_values.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace coreml_ep::mil {
namespace {

constexpr int kIntegerBits = 12;  // half of a float's, which leaves the rest for the input and the sum

bool are_integral(std::span<const float> weights) {
  constexpr uint32_t kLowBits = (1U << (24 - kIntegerBits)) - 1;
  float peak = 0;
  for (const float weight : weights) {
    if (std::bit_cast<uint32_t>(weight) & kLowBits) return false;  // nearly always at the first learnt weight
    peak = std::max(peak, std::abs(weight));
  }
  if (!std::isnormal(peak)) return false;
  const double units = std::ldexp(1.0, kIntegerBits - 1 - std::ilogb(peak));
  return std::ranges::all_of(weights,
                             [=](float weight) { return std::trunc(weight * units) == weight * units; });
}

FilterValues examine(std::span<const float> weights, size_t filter_size) {
  int special = 0, positive = 0, negative = 0;  // not bool, so that the loop vectorises
  for (const float weight : weights) {
    special |= !std::isfinite(weight);
    positive |= weight > 0;
    negative |= weight < 0;
  }
  bool learnt = positive && negative;
  for (size_t first = 0; learnt && first < weights.size(); first += filter_size)
    learnt = !are_integral(weights.subspan(first, filter_size));
  return {.finite = !special, .learnt = learnt};
}

template <class Answer, class Find>
Answer remembered(Value weight, const Key& key, const Find& find) {
  return *weight.constant()->derived<Answer>(key, [&] {
    const Bytes bytes = weight.constant()->bytes();
    const auto* first = reinterpret_cast<const float*>(bytes.get());
    return std::make_shared<Answer>(find(std::span(first, first + weight.count())));
  });
}

bool is_known(Value weight) {
  return weight.constant() && weight.dtype() == DType::fp32 && weight.count() > 0;
}

}  // namespace

bool is_integral(Value weight) {
  return is_known(weight) && remembered<bool>(weight, Key("integral"), are_integral);
}

bool is_finite(Value weight) { return filter_values(weight).finite; }

FilterValues filter_values(Value weight) {
  if (!is_known(weight)) return {};
  const size_t size = weight.rank() == 0 ? 1 : weight.count() / weight.dim(0);
  return remembered<FilterValues>(weight, Key("filter values", size),
                                  [=](std::span<const float> weights) { return examine(weights, size); });
}

}  // namespace coreml_ep::mil
