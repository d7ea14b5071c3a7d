// Convolutions, pools and upsampling as MIL lays them out, one channel's plane after another. They serve
// constant folding and tensors with too few channels to fill a vector. The rest run with channels last.
#include <cmath>
#include <limits>

#include "cpu/kernels/channelwise.h"
#include "cpu/kernels/elementwise.h"
#include "cpu/kernels/gemm.h"
#include "cpu/machine/isa.h"
#include "cpu/ops/window.h"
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

// The runs leave out padding, but zero times an infinite or NaN weight is NaN.
void multiply_padding(const Window& w, const float* weights, float* y) {
  const auto covers = [](const WindowAxis& axis, int64_t position, int64_t tap) {
    return axis.source(position, tap) >= 0 && axis.source(position, tap) < axis.in;
  };
  for (int64_t tap = 0; tap < w.taps(); ++tap) {
    for (int64_t i = 0; !std::isfinite(weights[tap]) && i < w.out_count(); ++i) {
      const int64_t line = i / w.width.out, kernel_line = tap / w.width.kernel;
      if (!covers(w.width, i % w.width.out, tap % w.width.kernel) ||
          !covers(w.height, line % w.height.out, kernel_line % w.height.kernel) ||
          !covers(w.depth, line / w.height.out, kernel_line / w.height.kernel))
        y[i] = NAN;
    }
  }
}

// A transposed convolution slides the same window, with the roles of input and output exchanged.
Step convolution(const Op& op) {
  const bool transposed = op.is(mil::conv_transpose), biased = static_cast<bool>(op[2]);
  const Shape in = op[0].shape().from(2), out = op.output().shape().from(2);
  const Window w(sliding_of(op), transposed ? out : in, transposed ? in : out, op[1].shape().from(2));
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
      if (!transposed) multiply_padding(w, weights, y);
      for (int64_t line = 0; line < w.out_lines(); ++line) {
        for_runs(w, line, [&](int64_t strided, int64_t dense, int64_t count, int64_t tap) {
          if (transposed) return add_scaled(weights[tap], x + dense, 1, y + strided, w.width.stride, count);
          add_scaled(weights[tap], x + strided, w.width.stride, y + dense, 1, count);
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

// Pools the lines under an output line into one, and then that line with itself shifted. Both times the
// positions of a line take the place of the channels in the kernels for channels last.
void pool_line(const Window& w, int64_t line, bool average, const float* x, float* y) {
  const ChannelwiseKernels& vector = kernels<ChannelwiseKernels>();
  const WindowAxis& axis = w.width;
  const int64_t starts = (axis.out - 1) * axis.stride + 1,
                length = std::max(starts + axis.kernel - 1, axis.pad + axis.in);
  auto* padded = reinterpret_cast<float*>(thread_scratch((length + starts) * sizeof(float)));
  auto* sources = reinterpret_cast<WindowLine::Source*>(
      thread_scratch(w.taps() * sizeof(WindowLine::Source), /*slot=*/1));
  const auto combine = [&](int64_t count, int64_t positions, float* out) {
    const WindowLine whole{sources, count, positions, 1, 1, 1, 1, 0, 0, 1, out};
    average ? vector.average(whole, 1) : vector.maximum(whole);
  };
  int64_t lines = 0;
  w.for_lines(line, [&](int64_t source, int64_t) { sources[lines++].x = x + source * axis.in; });
  const float neutral = average ? 0 : -std::numeric_limits<float>::infinity();
  std::fill_n(padded, axis.pad, neutral);
  std::fill(padded + axis.pad + axis.in, padded + length, neutral);
  combine(lines, axis.in, padded + axis.pad);
  for (int64_t tap = 0; tap < axis.kernel; ++tap) sources[tap].x = padded + tap;
  combine(axis.kernel, starts, axis.stride == 1 ? y : padded + length);
  for (int64_t i = 0; axis.stride > 1 && i < axis.out; ++i) y[i] = padded[length + i * axis.stride];
}

void divide_line(const Window& w, int64_t line, bool exclude_padding, float* sums) {
  int64_t lines = 0;
  w.for_lines(line, [&](int64_t, int64_t) { ++lines; });
  const auto divide = [&](int64_t begin, int64_t end, int64_t taps) {
    const auto count = static_cast<float>(std::max<int64_t>(taps, 1));
    kernels<ElementwiseKernels>().combine(Arithmetic::div, sums + begin, 1, &count, 0, sums + begin,
                                          end - begin);
  };
  if (!exclude_padding) return divide(0, w.width.out, w.taps());
  const int64_t inner_end = w.width.positions_inside(w.width.kernel - 1).end;
  for (int64_t i = 0, end = 0; i < w.width.out; i = end) {
    const int64_t taps = w.width.taps_inside(i).size();
    end = taps == w.width.kernel ? inner_end : i + 1;
    divide(i, end, lines * taps);
  }
}

Step pool(const Op& op) {
  const Window w(sliding_of(op), op[0].shape().from(2), op.output().shape().from(2), op.ints("kernel_sizes"));
  const bool average = op.is(mil::avg_pool), exclude = average && op.flag("exclude_padding_from_average");
  const int64_t lines = op[0].dim(0) * op[0].dim(1) * w.out_lines();
  return {[=](const Call& call) {
    call.threads.for_ranges(lines, (w.taps() + 8) * w.width.out + 512, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const int64_t line = i % w.out_lines();
        float* y = call.out() + i * w.width.out;
        pool_line(w, line, average, call.in(0) + i / w.out_lines() * w.in_count(), y);
        if (average) divide_line(w, line, exclude, y);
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
        if (across == 2) {  // the usual factor, which the compiler vectorises if it knows it
          for (int64_t i = 0; i < width; ++i) y[2 * i] = y[2 * i + 1] = x[i];
        } else {
          for (int64_t i = 0; i < width; ++i) std::fill_n(y + i * across, across, x[i]);
        }
        for (int64_t i = 1; i < down; ++i) std::copy_n(y, wide, y + i * wide);
      }
    });
  }};
}

const Steps kSteps{{&mil::conv, convolution},
                   {&mil::conv_transpose, convolution},
                   {&mil::max_pool, pool},
                   {&mil::avg_pool, pool},
                   {&mil::upsample_nearest_neighbor, upsample}};

}  // namespace
}  // namespace coreml_ep::cpu
