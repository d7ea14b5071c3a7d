// Operators that combine the elements along axes: reductions, running totals and selection by rank.
#include <limits>

#include "builders/forms.h"
#include "mil/ops/reduction.h"
#include "mil/ops/tensor.h"

namespace coreml_ep::builders {
namespace {

using mil::like;
using Reduction = Value (*)(Value x, const Ints& axes, bool keep);

// With noop_with_empty_axes and no axes, the steps around the reduction still apply: ReduceL1 gives |x|.
NodeBuilder reduce(Reduction reduction) {
  return [=](Node& node) -> Emitter {
    const IntsArgument given_axes(node, "axes", 1);
    const bool keep = node.flag("keepdims", true), none_means_all = !node.flag("noop_with_empty_axes");
    return [=](Builder&, Inputs in) {
      Ints axes;
      for (const int64_t given : given_axes(in)) {
        const int64_t axis = mil::wrap_axis(given, in[0].rank());
        if (!axes.contains(axis)) axes.push_back(axis);
      }
      if (axes.empty() && none_means_all) axes = mil::iota(0, in[0].rank());
      return mil::cast(reduction(in[0], axes, keep), in[0].dtype());
    };
  };
}

Value sum(Value x, const Ints& axes, bool keep) { return mil::reduce_sum(x, axes, keep); }
Value product(Value x, const Ints& axes, bool keep) { return mil::reduce_prod(x, axes, keep); }
Value sum_of_squares(Value x, const Ints& axes, bool keep) { return sum(x * x, axes, keep); }
Value l1_norm(Value x, const Ints& axes, bool keep) { return sum(mil::abs(x), axes, keep); }
Value log_sum(Value x, const Ints& axes, bool keep) {
  return mil::log(sum(mil::cast(x, DType::fp32), axes, keep));
}

// In fp32, because squares overflow fp16 from 256 on.
Value l2_norm(Value x, const Ints& axes, bool keep) {
  return mil::sqrt(sum_of_squares(mil::cast(x, DType::fp32), axes, keep));
}

template <const mil::Reduce& kExtreme>
Value extreme(Value x, const Ints& axes, bool keep) {
  if (x.dtype() != DType::boolean) return kExtreme(x, axes, keep);
  const Value number = kExtreme(mil::cast(x, DType::int32), axes, keep);
  return mil::greater(number, like(number, 0));
}

Value mean(Value x, const Ints& axes, bool keep) {
  if (mil::is_float(x.dtype())) return mil::reduce_mean(x, axes, keep);
  const Value total = sum(mil::cast(x, DType::int64), axes, keep);
  return x.count() == 0 ? total : total / x.builder().integer(x.count() / total.count());
}

// The largest element is taken out first so that exp cannot overflow, unless it is infinite itself.
Value log_sum_exp(Value x, const Ints& axes, bool keep) {
  x = mil::cast(x, DType::fp32);
  const Value largest = mil::reduce_max(x, axes, true);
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
      if (!last) return mil::cast(first(x, axis, keep), DType::int64);
      const Value from_end = first(mil::reverse(x, {axis}), axis, keep);
      return mil::cast(static_cast<double>(x.dim(axis) - 1) - from_end, DType::int64);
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
Value running_product(Value x, int64_t axis, bool exclusive, bool reverse) {
  if (x.count() == 0) return x;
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

const Operators kOperators{
    {"ArgMax", position_of(mil::reduce_argmax)},
    {"ArgMin", position_of(mil::reduce_argmin)},
    {"CumProd", running(running_product)},
    {"CumSum", running(running_sum)},
    {"ReduceL1", reduce(l1_norm)},
    {"ReduceL2", reduce(l2_norm)},
    {"ReduceLogSum", reduce(log_sum)},
    {"ReduceLogSumExp", reduce(log_sum_exp)},
    {"ReduceMax", reduce(extreme<mil::reduce_max>)},
    {"ReduceMean", reduce(mean)},
    {"ReduceMin", reduce(extreme<mil::reduce_min>)},
    {"ReduceProd", reduce(product)},
    {"ReduceSum", reduce(sum)},
    {"ReduceSumSquare", reduce(sum_of_squares)},
    {"TopK", top_k},
};

}  // namespace
}  // namespace coreml_ep::builders
