#include "coreml/range.h"

#include <cfloat>
#include <cmath>
#include <limits>

#include "mil/ops/convolution.h"
#include "mil/ops/linear.h"
#include "mil/ops/quantized.h"
#include "mil/ops/reduction.h"
#include "mil/ops/tensor.h"

namespace coreml_ep::coreml {
namespace {

constexpr Range kAnything{-HUGE_VAL, HUGE_VAL};
constexpr int kDepth = 8;  // ops to look back through; this bounds the cost, and only loosens the result

struct Scan {
  Range range{HUGE_VAL, -HUGE_VAL};
  bool all_finite = true;
};

template <class T>
Scan scan(const T* elements, int64_t count) {
  Scan found;
  Range& range = found.range;
  for (int64_t i = 0; i < count; ++i) {
    const auto element = static_cast<double>(elements[i]);
    found.all_finite &= std::isfinite(element);
    if (std::isfinite(element)) range = {std::min(range.low, element), std::max(range.high, element)};
  }
  if (range.low > range.high) range = {0, 0};
  return found;
}

Scan scan(Value constant) {
  if (constant.dtype() == DType::fp32) {
    return scan(reinterpret_cast<const float*>(constant.constant()->bytes().get()), constant.count());
  }
  return scan(constant.reals().data(), constant.count());
}

Scan scanned(Value value) {
  const mil::Key key("range", value.dtype());
  return *value.constant()->derived<Scan>(key, [&] { return std::make_shared<Scan>(scan(value)); });
}

Range join(Range a, Range b) { return {std::min(a.low, b.low), std::max(a.high, b.high)}; }

Range times(Range a, Range b) {
  const auto [low, high] = std::minmax({a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high});
  return {low, high};
}

Range sum_of_up_to(int64_t count, Range terms) { return times(terms, {0, static_cast<double>(count)}); }

Range value_range(Value value, int depth);

// The ops that integers and floats share.
Range arithmetic_range(const Op& op, const std::function<Range(size_t)>& operand) {
  if (op.is(mil::concat)) {
    Range range = operand(0);
    for (size_t i = 1; i < op.inputs.size(); ++i) range = join(range, operand(i));
    return range;
  }
  if (moves_data(op) || is_any(op, mil::reduce_max, mil::reduce_min)) return operand(0);
  if (op.is(mil::select)) return join(operand(1), operand(2));
  if (op.is(mil::abs)) return {0, operand(0).magnitude()};
  if (op.is(mil::sign)) return {-1, 1};
  if (op.is(mil::cumsum)) return sum_of_up_to(op[0].dim(op.integer("axis")), operand(0));
  if (op.is(mil::reduce_sum)) return sum_of_up_to(op[0].count() / op.output().count(), operand(0));
  if (!is_any(op, mil::add, mil::sub, mil::mul, mil::matmul, mil::minimum, mil::maximum)) return kAnything;
  const Range x = operand(0), y = operand(1);
  if (op.is(mil::add)) return {x.low + y.low, x.high + y.high};
  if (op.is(mil::sub)) return {x.low - y.high, x.high - y.low};
  if (op.is(mil::mul)) return times(x, y);
  if (op.is(mil::matmul)) return sum_of_up_to(op[0].dim(op.flag("transpose_x") ? -2 : -1), times(x, y));
  if (op.is(mil::minimum)) return {std::min(x.low, y.low), std::min(x.high, y.high)};
  return {std::max(x.low, y.low), std::max(x.high, y.high)};
}

Range op_range(const Op& op, int depth) {
  const auto operand = [&](size_t i) {
    return value_range(op[i], op.is(mil::concat) && i > 0 ? depth / 2 : depth - 1);
  };
  if (op.is(mil::cast)) return mil::is_float(op[0].dtype()) ? kAnything : operand(0);
  return arithmetic_range(op, operand);
}

Range value_range(Value value, int depth) {
  if (value.constant()) return scanned(value).range;
  const Range limits = limits_of(value.dtype());
  const Op* op = value.producer();
  if (!op || depth <= 0 || value.dtype() == DType::boolean) return limits;
  if (is_any(*op, mil::reduce_argmax, mil::reduce_argmin, mil::topk) && value == op->outputs.back()) {
    return {0, static_cast<double>((*op)[0].dim(op->integer("axis")) - 1)};
  }
  const Range range = op_range(*op, depth);
  return range.within(limits) ? range : limits;
}

}  // namespace

Range limits_of(DType dtype) {
  if (dtype == DType::boolean) return {0, 1};
  if (dtype == DType::fp16) return {-kLargestHalf, kLargestHalf};
  if (dtype == DType::fp32) return {-std::numeric_limits<float>::max(), std::numeric_limits<float>::max()};
  const double count = std::ldexp(1, mil::bits_of(dtype));
  return mil::name_of(dtype).starts_with('u') ? Range{0, count - 1} : Range{-count / 2, count / 2 - 1};
}

Range range_of(Value value) { return value_range(value, kDepth); }

Range unwrapped_range(const Op& op) { return op_range(op, kDepth); }

Range float_range(const Op& op, const std::function<Range(size_t)>& operand) {
  const auto up_to = [](double size) { return Range{-size, size}; };
  if (is_any(op, mil::sigmoid, mil::sigmoid_hard, mil::softmax)) return {0, 1};
  if (is_any(op, mil::tanh, mil::erf, mil::sin, mil::cos)) return up_to(1);
  if (is_any(op, mil::asin, mil::acos, mil::atan)) return up_to(4);
  if (is_any(op, mil::log, mil::atanh)) return up_to(104);  // the logarithm of the smallest fp32
  if (op.is(mil::dequantize)) return up_to(255 * operand(1).magnitude());
  if (is_any(op, mil::trunc_mod, mil::floor_mod)) return up_to(limits_of(op.output().dtype()).high);
  if (op.def->compressed) return kAnything;
  const Range x = operand(0);
  if (is_any(op, mil::cast, mil::topk, mil::reduce_mean, mil::max_pool, mil::upsample_nearest_neighbor))
    return x;
  if (op.is(mil::avg_pool)) return join(x, {0, 0});
  if (is_any(op, mil::floor, mil::ceil, mil::round)) return {std::floor(x.low), std::ceil(x.high)};
  if (op.is(mil::relu)) return {0, std::max(x.high, 0.0)};
  if (is_any(op, mil::gelu, mil::silu, mil::softplus)) return {-1, std::max(x.high, 0.0) + 1};
  if (op.is(mil::sqrt)) return {0, std::sqrt(x.magnitude())};
  if (op.is(mil::exp)) return {0, std::exp(x.high)};
  if (op.is(mil::leaky_relu)) return join(x, times(x, up_to(op.real("alpha"))));
  if (op.is(mil::elu)) return join(x, up_to(std::abs(op.real("alpha"))));
  if (op.is(mil::clip)) {
    const double low = op.real("alpha"), high = op.real("beta");
    return {std::clamp(x.low, low, high), std::clamp(x.high, low, high)};
  }
  if (op.is(mil::pad)) {
    const double fill = op.param("constant_val").real;
    return std::isfinite(fill) ? join(x, {fill, fill}) : x;
  }
  if (is_any(op, mil::scatter, mil::scatter_along_axis) && op.text("mode") == "update")
    return join(x, operand(2));
  if (op.is(mil::real_div)) {
    const Range y = operand(1);
    return y.low > 0 || y.high < 0 ? times(x, {1 / y.high, 1 / y.low}) : kAnything;
  }
  return arithmetic_range(op, operand);
}

bool is_all_finite(Value constant) { return scanned(constant).all_finite; }

}  // namespace coreml_ep::coreml
