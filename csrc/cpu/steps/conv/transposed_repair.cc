// The step for repair_transposed: it sums each NaN of a transposed convolution again, term by term.
#include <cmath>

#include "cpu/kernels/reduction.h"
#include "cpu/machine/isa.h"
#include "cpu/ops/channels_last.h"

namespace coreml_ep::cpu {
namespace {

// Calls visit(position in x, tap) for each tap that puts something at `target` in y.
template <class Visit>
void for_contributions(const WindowAxis& axis, int64_t target, const Visit& visit) {
  for (int64_t tap = 0; tap < axis.kernel; ++tap) {
    const int64_t distance = target - axis.source(0, tap);
    if (distance >= 0 && distance % axis.stride == 0 && distance / axis.stride < axis.out)
      visit(distance / axis.stride, tap);
  }
}

struct Repair {
  Window w;                         // slides over y, with one position for each of x
  int64_t count;                    // of y
  int64_t groups, inputs, outputs;  // channels in each group

  float element(const Call& call, int64_t index) const {
    const int64_t channel = index % (groups * outputs), position = index / (groups * outputs);
    const int64_t line = position / w.width.in, first_input = channel / outputs * inputs;
    const float* image = call.in(1) + position / w.in_count() * w.out_count() * groups * inputs + first_input;
    const float* filter = call.in(2) + (first_input * outputs + channel % outputs) * w.taps();
    float sum = 0;
    for_contributions(w.depth, line / w.height.in % w.depth.in, [&](int64_t plane, int64_t i) {
      for_contributions(w.height, line % w.height.in, [&](int64_t row, int64_t j) {
        for_contributions(w.width, position % w.width.in, [&](int64_t column, int64_t k) {
          const float* x = image + ((plane * w.height.out + row) * w.width.out + column) * groups * inputs;
          const float* weights = filter + (i * w.height.kernel + j) * w.width.kernel + k;
          for (int64_t c = 0; c < inputs && !std::isnan(sum); ++c)
            sum += x[c] * weights[c * outputs * w.taps()];
        });
      });
    });
    return call.in(3) ? sum + call.in(3)[channel] : sum;
  }

  void operator()(const Call& call) const {
    call.threads.for_ranges(count, 1, [&](int64_t begin, int64_t end) {
      float* y = call.out();
      if (y != call.in(0)) std::copy(call.in(0) + begin, call.in(0) + end, y + begin);
      float total = 0;
      kernels<ReductionKernels>().reduce_rows(Reduction::sum, y + begin, &total, 1, end - begin);
      for (int64_t i = begin; std::isnan(total) && i < end; ++i) {
        if (std::isnan(y[i])) y[i] = element(call, i);
      }
    });
  }
};

Step repair(const Op& op) {
  const int64_t groups = op[0].dim(-1) / op[2].dim(1);
  return {.run = Repair{op.record<Window>(), op[0].count(), groups, op[2].dim(0) / groups, op[2].dim(1)},
          .overwrite = 1};
}

const Steps kSteps{{&repair_transposed, repair}};

}  // namespace
}  // namespace coreml_ep::cpu
