// The step for resizing and sampling. Threads share the points of all outer slices as one range.
#include "mil/ops/interpolation.h"

#include "cpu/kernels/interpolation.h"
#include "cpu/machine/isa.h"
#include "cpu/step.h"

namespace coreml_ep::cpu {
namespace {

Step interpolate(const Op& op) {
  const mil::AxisSplit x = mil::split_at(op[0].shape(), op.integer("axis"));
  const int64_t terms = op[1].dim(0), points = op[1].dim(1);
  const auto run = [=](const Call& call) {
    const InterpolationTable table{call.in<int32_t>(1), call.in(2), terms, points};
    uint32_t largest = 0;  // a negative index counts as a huge one
    for (const uint32_t index : std::span(table.indices, terms * points)) largest = std::max(largest, index);
    if (largest >= std::min<int64_t>(x.size, INT32_MAX)) {
      fail("the index ", static_cast<int32_t>(largest), " is outside an axis of size ", x.size);
    }
    call.threads.for_ranges(x.outer * points, 2 * terms * (x.inner + 3), [&](int64_t begin, int64_t end) {
      for (int64_t outer = begin / points; outer * points < end; ++outer) {
        const int64_t first = outer * points;
        kernels<InterpolationKernels>().interpolate(
            table, call.in(0) + outer * x.size * x.inner, x.inner, std::max<int64_t>(begin - first, 0),
            std::min(end - first, points), call.out() + first * x.inner);
      }
    });
  };
  return {.run = run, .flops = 2 * terms * op.output().count()};
}

const Steps kSteps{{&mil::interpolate, interpolate}};

}  // namespace
}  // namespace coreml_ep::cpu
