// The inner loops of ops that treat each channel on its own, for tensors with their channels last.
#pragma once

#include <cstdint>

#include "cpu/kernels/finish.h"

namespace coreml_ep::cpu {

// Positions [begin, end) of one output line of a sliding window.
struct WindowLine {
  struct Source {
    const float* x;        // the start of an input line
    const float* weights;  // [kernel, channels] for that line
  };
  const Source* sources;  // those that are not padding
  int64_t source_count;
  int64_t channels, width, kernel, stride, dilation, pad;
  int64_t begin, end;
  float* out;  // the start of the line
};

struct ChannelwiseKernels {
  void (*convolve)(const WindowLine& line, const Finish& finish);
  void (*maximum)(const WindowLine& line);
  // Divides by `taps`; or, if that is 0, by the number of taps that are not padding.
  void (*average)(const WindowLine& line, int64_t taps);
  // Each channel's mean over `rows` positions, and its sum of squared differences from that mean.
  void (*moments)(const float* x, int64_t rows, int64_t channels, float* means, float* squares);
};

}  // namespace coreml_ep::cpu
