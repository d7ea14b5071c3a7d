// The geometry of a window that slides over up to three spatial axes, shared by convolutions and pools.
// Missing axes stand in front with size 1, so every kernel is written once, for three.
#pragma once

#include "cpu/step.h"

namespace coreml_ep::cpu {

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
};

// Which of the `count` indices first, first + step and so on lie in [0, size).
inline Range inside(int64_t first, int64_t step, int64_t count, int64_t size) {
  const int64_t begin = first >= 0 ? 0 : std::min(mil::ceil_div(-first, step), count);
  const int64_t end = first + (count - 1) * step < size ? count : mil::ceil_div(size - first, step);
  return {begin, std::max(begin, end)};
}

struct WindowAxis {
  int64_t in = 1, out = 1, kernel = 1, stride = 1, dilation = 1, pad = 0;  // `pad` is before

  int64_t source(int64_t position, int64_t tap) const { return position * stride + tap * dilation - pad; }
  int64_t extent() const { return (kernel - 1) * dilation + 1; }
  bool is_identity() const { return kernel == 1 && stride == 1 && pad == 0 && in == out; }
  // The taps of one position, and the positions of one tap, that fall inside the input.
  Range taps_inside(int64_t position) const { return inside(source(position, 0), dilation, kernel, in); }
  Range positions_inside(int64_t tap) const { return inside(source(0, tap), stride, out, in); }
};

// As in MIL: one stride and one dilation for each spatial axis, and the padding before and after it.
struct Sliding {
  Ints strides, pad, dilations;
};
Sliding sliding_of(const Op& op);  // for MIL's convolutions and pools

struct Window {
  WindowAxis depth, height, width;
  int64_t rank = 0;  // how many of those axes the tensors have

  Window() = default;
  Window(const Sliding& sliding, const Shape& in, const Shape& out, const Shape& kernel);

  Shape output_shape(Value x, int64_t channels) const;  // with channels last
  int64_t in_count() const { return depth.in * height.in * width.in; }
  int64_t out_count() const { return depth.out * height.out * width.out; }
  int64_t out_lines() const { return depth.out * height.out; }
  int64_t taps() const { return depth.kernel * height.kernel * width.kernel; }

  // Calls visit(input line, line of the kernel) for each line of the input under output line `line`.
  template <class Visit>
  void for_lines(int64_t line, const Visit& visit) const {
    const int64_t z = line / height.out, y = line % height.out;
    const Range planes = depth.taps_inside(z), rows = height.taps_inside(y);
    for (int64_t i = planes.begin; i < planes.end; ++i) {
      for (int64_t j = rows.begin; j < rows.end; ++j) {
        visit(depth.source(z, i) * height.in + height.source(y, j), i * height.kernel + j);
      }
    }
  }
};

// For an `x` with its channels last.
Shape spatial_sizes(Value x);
Window window_over(Value x, const Shape& kernel, const Sliding& sliding);

}  // namespace coreml_ep::cpu
