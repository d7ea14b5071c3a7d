// Operators that combine the elements along axes: reductions, running totals and selection by rank.
#include <cmath>
#include <limits>

#include "mil/ops/reduction.h"
#include "mil/ops/tensor.h"
#include "mil/ops/wide.h"
#include "onnx/vocabulary.h"

namespace coreml_ep::onnx {
namespace {

using mil::like;
using Reduction = Value (*)(Value x, const Ints& axes, bool keep);

// With noop_with_empty_axes and no axes, the steps around the reduction still apply: ReduceL1 gives |x|.
NodeBuilder reduce(Reduction reduction) {
  return [=](Node& node) -> Emitter {
    const IntsArgument given_axes(node, "axes", 1);
    const bool keep = node.flag("keepdims", true), none_means_all = !node.flag("noop_with_empty_axes");
    return [=](Builder&, Inputs in) {
      // As in ONNX Runtime, a scalar can be reduced along any axis.
      const int64_t rank = in[0].rank();
      Ints axes;
      for (const int64_t given : rank > 0 ? given_axes(in) : Ints()) {
        if (const int64_t axis = mil::wrap_axis(given, rank); !axes.contains(axis)) axes.push_back(axis);
      }
      if (axes.empty() && none_means_all) axes = mil::iota(0, rank);
      Value y = reduction(in[0], axes, keep);
      if (in[0].dtype() == DType::int32 && y.dtype() == DType::int64) {
        y = mil::minimum(mil::maximum(y, like(y, INT32_MIN)), like(y, INT32_MAX));
      }
      return mil::cast(y, in[0].dtype());
    };
  };
}

// A root or a logarithm of integers is truncated, so fp32's rounding would give other integers.
template <Reduction kReduction>
Emitter reduce_floats(Node& node) {
  if (mil::is_float(node.input_type(0))) return reduce(kReduction)(node);
  node.only_on_cpu("on integers it needs double precision");
  return reduce([](Value x, const Ints& axes, bool keep) {
    const double limit = std::nextafter(std::ldexp(1, mil::bits_of(x.dtype()) - 1), 0);
    return mil::clip(kReduction(mil::cast(x, DType::fp64), axes, keep), -limit - 1, limit);
  })(node);
}

// ONNX Runtime saturates an integer sum or product that does not fit. So does the CPU back end in int64,
// along adjacent axes, and on Core ML the guard sends such a run there.
Value saturating(const mil::Reduce& reduce, Value x, const Ints& axes, bool keep) {
  if (axes.size() <= 1) return reduce(mil::cast(x, DType::int64), axes, keep);
  Ints order;
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    if (!axes.contains(axis)) order.push_back(axis);
  }
  const Ints last = mil::iota(order.size(), x.rank());
  order.append(axes);
  const Value y = reduce(mil::transpose(mil::cast(x, DType::int64), order), last, keep);
  return keep ? mil::transpose(y, mil::inverse_of(order)) : y;
}

Value sum(Value x, const Ints& axes, bool keep) {
  if (mil::is_float(x.dtype())) return mil::reduce_sum(x, axes, keep);
  return saturating(mil::reduce_sum, x, axes, keep);
}

Value saturating_times(Value x, Value y) {
  const Value pairs = mil::concat({mil::unsqueeze(x, x.rank()), mil::unsqueeze(y, x.rank())}, -1);
  return saturating(mil::reduce_prod, pairs, {x.rank()}, /*keep=*/false);
}

Value sum_of_squares(Value x, const Ints& axes, bool keep) {
  return sum(mil::is_float(x.dtype()) ? x * x : saturating_times(x, x), axes, keep);
}

Value l1_norm(Value x, const Ints& axes, bool keep) {
  return sum(mil::is_float(x.dtype()) ? mil::abs(x) : saturating_times(x, mil::sign(x)), axes, keep);
}

Value log_sum(Value x, const Ints& axes, bool keep) {
  return mil::log(sum(mil::at_least_fp32(x), axes, keep));
}

// A partial product of floats can overflow or vanish where the whole does not, as in 0 * (1e30 * 1e30), and
// the order of the factors is up to the back end. A sum of logarithms cannot, but it is less exact, so it
// replaces only the products that it contradicts.
template <class Multiply, class Add>
Value product_in_any_order(Value x, const Multiply& multiply, const Add& add) {
  if (!mil::is_float(x.dtype())) return multiply(x);
  constexpr double kAgreement = 1e-3;  // well above the rounding of the sum
  const Value wide = mil::at_least_fp32(x), direct = multiply(wide);
  const Value logarithm = add(mil::log(mil::abs(wide)));
  const Value agrees = mil::less(mil::abs(mil::log(mil::abs(direct)) - logarithm), like(wide, kAgreement));
  return mil::cast(mil::select(agrees, direct, multiply(mil::sign(wide)) * mil::exp(logarithm)), x.dtype());
}

Value product(Value x, const Ints& axes, bool keep) {
  if (!mil::is_float(x.dtype())) return saturating(mil::reduce_prod, x, axes, keep);
  return product_in_any_order(
      x, [&](Value factors) { return mil::reduce_prod(factors, axes, keep); },
      [&](Value terms) { return sum(terms, axes, keep); });
}

// In fp32, because squares overflow fp16 from 256 on.
Value l2_norm(Value x, const Ints& axes, bool keep) {
  return mil::sqrt(sum_of_squares(mil::at_least_fp32(x), axes, keep));
}

template <const mil::Reduce& kExtreme>
Value extreme(Value x, const Ints& axes, bool keep) {
  if (x.dtype() != DType::boolean) return kExtreme(x, axes, keep);
  const Value number = kExtreme(mil::cast(x, DType::int32), axes, keep);
  return mil::greater(number, like(number, 0));
}

// The sum of integers may overflow where their mean does not, so quotients and remainders are summed apart.
Value integer_mean(Value x, int64_t count, const Ints& axes, bool keep) {
  const Value wide = mil::cast(x, DType::int64), divisor = x.builder().integer(count);
  const Value remainders = sum(mil::trunc_mod(wide, divisor), axes, keep);
  const Value whole = sum(wide / divisor, axes, keep) + remainders / divisor;
  // The mean is rounded towards zero, so a fraction of the other sign takes one off.
  const Value fraction = mil::sign(mil::trunc_mod(remainders, divisor));
  return mil::select(mil::less(mil::sign(whole) * fraction, like(whole, 0)), whole + fraction, whole);
}

// ONNX leaves the mean of no elements undefined, and ONNX Runtime gives 0.
Value mean(Value x, const Ints& axes, bool keep) {
  if (x.count() == 0) return sum(x, axes, keep);
  if (mil::is_float(x.dtype())) return mil::reduce_mean(x, axes, keep);
  return integer_mean(x, mil::product(mil::permute(x.shape(), axes)), axes, keep);
}

// The largest element is taken out first so that exp cannot overflow, unless it is infinite itself.
Value log_sum_exp(Value x, const Ints& axes, bool keep) {
  x = mil::at_least_fp32(x);
  const Value largest = mil::reduce_max(x, axes, /*keep_dims=*/true);
  const Value finite = mil::less(mil::abs(largest), like(x, std::numeric_limits<double>::infinity()));
  const Value shift = mil::select(finite, largest, like(x, 0));
  const Value rest = log_sum(mil::exp(x - shift), axes, keep);
  return rest + mil::reshape(shift, rest.shape());
}

NodeBuilder position_of(const mil::ReduceArg& first) {
  return [&first](Node& node) -> Emitter {
    const int64_t axis = node.integer("axis", 0);
    const bool keep = node.flag("keepdims", true), last = node.flag("select_last_index");
    return [=, &first](Builder&, Inputs in) {
      const Value x = in[0];
      if (x.rank() == 0) return x.builder().integer(0);
      if (!last) return mil::cast(first(x, axis, keep), DType::int64);
      // Not the first of the reversed elements: a NaN wins only in the first place.
      const Value is_best =
          mil::equal(x, mil::gather_along_axis(x, first(x, axis, /*keep_dims=*/true), axis));
      const Value places = mil::along_axis(mil::arange(x.builder(), x.dim(axis)), axis, x.rank());
      return mil::cast(mil::reduce_max(mil::select(is_best, places, like(places, 0)), {axis}, keep),
                       DType::int64);
    };
  };
}

Emitter top_k(Node& node) {
  const auto k = node.find<int64_t>("k");
  node.needs_value(1);
  const int64_t axis = node.integer("axis", -1);
  const bool largest = node.flag("largest", true);
  node.ignore("sorted");  // without it any order will do
  return [=](Builder&, Inputs in) {
    const Values best = mil::topk(in[0], k ? *k : in[1].integer(), axis, !largest);
    return Outputs{best[0], mil::cast(best[1], DType::int64)};
  };
}

NodeBuilder running(Value (*scan)(Value x, int64_t axis, bool exclusive, bool reverse)) {
  return [=](Node& node) -> Emitter {
    node.needs_value(1);
    const bool exclusive = node.flag("exclusive"), reverse = node.flag("reverse");
    return [=](Builder&, Inputs in) {
      return scan(in[0], mil::wrap_axis(in[1].integer(), in[0].rank()), exclusive, reverse);
    };
  };
}

Value running_sum(Value x, int64_t axis, bool exclusive, bool reverse) {
  return mil::cumsum(x, axis, exclusive, reverse);
}

// MIL has no running product. Multiplying by a shifted copy doubles the reach of each element.
Value product_by_doubling(Value x, int64_t axis, bool exclusive, bool reverse) {
  const int64_t size = x.dim(axis);
  const auto shifted = [&](int64_t distance) {
    Ints ones(2 * x.rank(), 0);
    ones[2 * axis + (reverse ? 1 : 0)] = distance;
    const int64_t begin = reverse ? distance : 0;
    return mil::slice(mil::pad(x, ones, "constant", 1.0), axis, begin, begin + size);
  };
  if (exclusive) x = shifted(1);
  for (int64_t reach = 1; reach < size; reach *= 2) x = x * shifted(reach);
  return x;
}

Value running_product(Value x, int64_t axis, bool exclusive, bool reverse) {
  if (x.count() == 0) return x;
  return product_in_any_order(
      x, [=](Value factors) { return product_by_doubling(factors, axis, exclusive, reverse); },
      [=](Value terms) { return running_sum(terms, axis, exclusive, reverse); });
}

const Operators kOperators{
    {"ArgMax", position_of(mil::reduce_argmax)},
    {"ArgMin", position_of(mil::reduce_argmin)},
    {"CumProd", running(running_product)},
    {"CumSum", running(running_sum)},
    {"ReduceL1", reduce(l1_norm)},
    {"ReduceL2", reduce_floats<l2_norm>},
    {"ReduceLogSum", reduce_floats<log_sum>},
    {"ReduceLogSumExp", reduce_floats<log_sum_exp>},
    {"ReduceMax", reduce(extreme<mil::reduce_max>)},
    {"ReduceMean", reduce(mean)},
    {"ReduceMin", reduce(extreme<mil::reduce_min>)},
    {"ReduceProd", reduce(product)},
    {"ReduceSum", reduce(sum)},
    {"ReduceSumSquare", reduce(sum_of_squares)},
    {"TopK", top_k},
};

}  // namespace
}  // namespace coreml_ep::onnx
