#include "coreml/range.h"

#include <cmath>

#include "mil/ops/linear.h"
#include "mil/ops/reduction.h"
#include "mil/ops/tensor.h"

namespace coreml_ep::coreml {
namespace {

constexpr Range kAnything{-HUGE_VAL, HUGE_VAL};
constexpr int kDepth = 8;  // ops to look back through; this bounds the cost, and only loosens the result

template <class T>
Range scan(const T* elements, int64_t count) {
  Range range{HUGE_VAL, -HUGE_VAL};
  for (int64_t i = 0; i < count; ++i) {
    const auto element = static_cast<double>(elements[i]);
    if (std::isfinite(element)) range = {std::min(range.low, element), std::max(range.high, element)};
  }
  return range.low <= range.high ? range : Range{0, 0};
}

Range scan(Value constant) {
  if (constant.dtype() == DType::fp32) {
    return scan(reinterpret_cast<const float*>(constant.constant()->bytes().get()), constant.count());
  }
  return scan(constant.reals().data(), constant.count());
}

Range join(Range a, Range b) { return {std::min(a.low, b.low), std::max(a.high, b.high)}; }

Range times(Range a, Range b) {
  const auto [low, high] = std::minmax({a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high});
  return {low, high};
}

Range sum_of_up_to(int64_t count, Range terms) { return times(terms, {0, static_cast<double>(count)}); }

Range value_range(Value value, int depth);

Range op_range(const Op& op, int depth) {
  const auto operand = [&](size_t i) { return value_range(op[i], depth - 1); };
  if (op.is(mil::concat)) {
    Range range = operand(0);
    for (size_t i = 1; i < op.inputs.size(); ++i) range = join(range, value_range(op[i], depth / 2));
    return range;
  }
  if (moves_data(op) || is_any(op, mil::reduce_max, mil::reduce_min)) return operand(0);
  if (op.is(mil::cast)) return mil::is_float(op[0].dtype()) ? kAnything : operand(0);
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

Range value_range(Value value, int depth) {
  if (value.constant()) {
    const mil::Key key("range", value.dtype());
    return *value.constant()->form<Range>(key, [&] { return std::make_shared<Range>(scan(value)); });
  }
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

Range limits_of(DType integer_type) {
  if (integer_type == DType::boolean) return {0, 1};
  const double count = std::ldexp(1, mil::bits_of(integer_type));
  return mil::name_of(integer_type).starts_with('u') ? Range{0, count - 1} : Range{-count / 2, count / 2 - 1};
}

Range range_of(Value value) { return value_range(value, kDepth); }

Range unwrapped_range(const Op& op) { return op_range(op, kDepth); }

}  // namespace coreml_ep::coreml
