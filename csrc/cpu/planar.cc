// Convolutions, pools and upsampling as MIL lays them out, one channel's plane after another. They serve
// constant folding and tensors with too few channels to fill a vector; layout.cc takes the rest elsewhere.
#include <limits>

#include "cpu/isa.h"
#include "cpu/kernels/gemm.h"
#include "cpu/window.h"
#include "mil/ops/convolution.h"

namespace coreml_ep::cpu {
namespace {

// Calls visit(offset in the window's input, offset in its output, count, tap) for each run of positions
// that one tap covers, in output line `line`.
template <class Visit>
void for_runs(const Window& w, int64_t line, const Visit& visit) {
  w.for_lines(line, [&](int64_t source, int64_t kernel_line) {
    for (int64_t tap = 0; tap < w.width.kernel; ++tap) {
      const Range run = w.width.positions_inside(tap);
      if (run.size() == 0) continue;
      visit(source * w.width.in + w.width.source(run.begin, tap), line * w.width.out + run.begin, run.size(),
            kernel_line * w.width.kernel + tap);
    }
  });
}

// A transposed convolution slides the same window, with the roles of input and output exchanged.
Step convolution(const Op& op) {
  const bool transposed = op.is(mil::conv_transpose), biased = static_cast<bool>(op[2]);
  const Shape in = op[0].shape().from(2), out = op.output().shape().from(2);
  const Window w(op, transposed ? out : in, transposed ? in : out, op[1].shape().from(2));
  const int64_t groups = op.integer("groups"), planes = op[0].dim(0) * op.output().dim(1);
  const int64_t inputs = op[0].dim(1) / groups, outputs = op.output().dim(1) / groups;
  const int64_t in_count = mil::product(in), out_count = mil::product(out);
  const int64_t plane_work = inputs * w.taps() * w.out_count();
  const auto add_scaled = kernels<GemmKernels>().add_scaled;
  const auto plane = [=](const Call& call, int64_t index) {
    const int64_t channel = index % (groups * outputs), group = channel / outputs;
    float* y = call.out() + index * out_count;
    std::fill_n(y, out_count, biased ? call.in(2)[channel] : 0.0F);
    for (int64_t c = 0; c < inputs; ++c) {
      const float* x = call.in(0) + (index / outputs * inputs + c) * in_count;
      const int64_t filter =
          transposed ? (group * inputs + c) * outputs + channel % outputs : channel * inputs + c;
      const float* weights = call.in(1) + filter * w.taps();
      for (int64_t line = 0; line < w.out_lines(); ++line) {
        for_runs(w, line, [&](int64_t wide, int64_t narrow, int64_t count, int64_t tap) {
          if (transposed) return add_scaled(weights[tap], x + narrow, 1, y + wide, w.width.stride, count);
          add_scaled(weights[tap], x + wide, w.width.stride, y + narrow, 1, count);
        });
      }
    }
  };
  return {.run =
              [=](const Call& call) {
                call.threads.for_ranges(planes, plane_work, [&](int64_t begin, int64_t end) {
                  for (int64_t i = begin; i < end; ++i) plane(call, i);
                });
              },
          .flops = 2 * planes * plane_work};
}

void max_line(const Window& w, int64_t line, const float* x, float* y) {
  std::fill_n(y + line * w.width.out, w.width.out, -std::numeric_limits<float>::infinity());
  for_runs(w, line, [&](int64_t from, int64_t to, int64_t count, int64_t) {
    for (int64_t i = 0; i < count; ++i) y[to + i] = std::max(y[to + i], x[from + i * w.width.stride]);
  });
}

void average_line(const Window& w, int64_t line, bool exclude_padding, const float* x, float* y) {
  float* sums = y + line * w.width.out;
  std::fill_n(sums, w.width.out, 0.0F);
  for_runs(w, line, [&](int64_t from, int64_t to, int64_t count, int64_t) {
    kernels<GemmKernels>().add_scaled(1, x + from, w.width.stride, y + to, 1, count);
  });
  int64_t lines = 0;
  w.for_lines(line, [&](int64_t, int64_t) { ++lines; });
  for (int64_t i = 0; i < w.width.out; ++i) {
    const int64_t count = exclude_padding ? lines * w.width.taps_inside(i).size() : w.taps();
    sums[i] /= static_cast<float>(std::max<int64_t>(count, 1));
  }
}

Step pool(const Op& op) {
  const Window w(op, op[0].shape().from(2), op.output().shape().from(2), op.ints("kernel_sizes"));
  const bool average = op.is(mil::avg_pool), exclude = average && op.flag("exclude_padding_from_average");
  const int64_t lines = op[0].dim(0) * op[0].dim(1) * w.out_lines();
  return {[=](const Call& call) {
    call.threads.for_ranges(lines, 8 * w.taps() * w.width.out, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const int64_t plane = i / w.out_lines(), line = i % w.out_lines();
        const float* x = call.in(0) + plane * w.in_count();
        float* y = call.out() + plane * w.out_count();
        average ? average_line(w, line, exclude, x, y) : max_line(w, line, x, y);
      }
    });
  }};
}

Step upsample(const Op& op) {
  const int64_t down = op.integer("scale_factor_height"), across = op.integer("scale_factor_width");
  const int64_t width = op[0].dim(-1), lines = op[0].count() / width, wide = width * across;
  return {[=](const Call& call) {
    call.threads.for_ranges(lines, 4 * wide * down, [&](int64_t begin, int64_t end) {
      for (int64_t line = begin; line < end; ++line) {
        const float* x = call.in(0) + line * width;
        float* y = call.out() + line * down * wide;
        for (int64_t i = 0; i < width; ++i) std::fill_n(y + i * across, across, x[i]);
        for (int64_t i = 1; i < down; ++i) std::copy_n(y, wide, y + i * wide);
      }
    });
  }};
}

const Kernels kKernels{{&mil::conv, convolution},
                       {&mil::conv_transpose, convolution},
                       {&mil::max_pool, pool},
                       {&mil::avg_pool, pool},
                       {&mil::upsample_nearest_neighbor, upsample}};

}  // namespace
}  // namespace coreml_ep::cpu
