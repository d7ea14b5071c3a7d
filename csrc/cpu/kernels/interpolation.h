// Weighted sums of the slices that a table of indices chooses.
#pragma once

#include <cstdint>

namespace coreml_ep::cpu {

struct InterpolationTable {
  const int32_t* indices;  // [terms, points], all in range
  const float* weights;    // [terms, points]
  int64_t terms, points;
};

struct InterpolationKernels {
  // Writes the points from `begin` to `end` of out [points, width], from x [size, width].
  void (*interpolate)(const InterpolationTable& table, const float* x, int64_t width, int64_t begin,
                      int64_t end, float* out);
};

}  // namespace coreml_ep::cpu
