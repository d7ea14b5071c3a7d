// The transforms of one tile of a fast convolution, with channels last. A tile is a line or a square.
// Along an axis it is a polynomial, which is evaluated at chosen points; each value goes to its own plane.
#pragma once

#include <cstdint>

#include "cpu/kernels/finish.h"

namespace coreml_ep::cpu {

// The planes of a line of `inputs` positions; see winograd_points.h.
constexpr int products_for(int inputs) { return inputs <= 6 ? inputs : inputs / 2 * 3 - 2; }

struct Tile {
  int64_t origin;                    // the offset of its first position, which may be outside the image
  int64_t row_step, column_step;     // in floats
  int64_t top, bottom, left, right;  // the part that lies inside
  int64_t channels;
  int64_t plane_step;  // each plane is padded to whole vectors
  int64_t ahead;       // the distance to the next tile, which is fetched meanwhile
};

// `count` floats of each tap of some filters, in whole vectors.
struct Filters {
  const float* data;
  int64_t taps;  // along an axis: from 2 to most_taps, and odd for a square
  int64_t tap_step, count;
};

// Sums one output of a tile directly, and returns the sums from `channel` on, up to the end of its vector.
struct DirectSum {
  const float* (*compute)(const void* context, int64_t row, int64_t column, int64_t channel);
  const void* context;
};

struct TileTransforms {
  int inputs, most_taps;  // along an axis
  void (*weigh)(const Filters& filters, float* planes, int64_t plane_step);
  void (*forward)(const Tile& tile, const float* x, float* planes);
  // `outputs` is inputs - taps + 1. `direct` gives those that are not finite or may be rounding error alone.
  void (*backward)(const Tile& tile, int64_t outputs, const float* planes, const DirectSum& direct,
                   const Finish& finish, float* y);
};

struct WinogradKernels {
  TileTransforms squares[2], lines[5];  // longest first
};

}  // namespace coreml_ep::cpu
