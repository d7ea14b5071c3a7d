// The transforms of one tile of a fast convolution, with channels last. A tile is a line or a square.
// Along an axis it is a polynomial, which is evaluated at chosen points; each value goes to its own plane.
#pragma once

#include <cstdint>

#include "cpu/kernels/finish.h"

namespace coreml_ep::cpu {

// The points for 4 inputs are 0, 1, -1 and infinity. Those for 6 are 0, these two with their negatives in
// turn, and infinity: they round less than 1 and 2 would. More real points would amplify rounding errors, so
// longer tiles have 0, 1, -1, the other roots of unity above the real axis, and infinity.
inline constexpr float kNearPoint = 0.625F, kFarPoint = 1.5F;

// A complex point has three planes: with Re - i Im as its value, they hold Re + Im, Re and Im.
constexpr int products_for(int inputs) { return inputs <= 6 ? inputs : inputs / 2 * 3 - 2; }

struct Tile {
  int64_t origin;                    // the offset of its first position, which may be outside the image
  int64_t row_step, column_step;     // in floats
  int64_t top, bottom, left, right;  // the part that lies inside
  int64_t channels;
  int64_t plane_step;  // each plane is padded to whole vectors
  int64_t ahead;       // the distance to the next tile, which is fetched meanwhile
};

struct TileTransforms {
  int inputs;  // along an axis
  void (*forward)(const Tile& tile, const float* x, float* planes);
  // `outputs` is inputs - taps + 1.
  void (*backward)(const Tile& tile, int64_t outputs, const float* planes, const Finish& finish, float* y);
};

struct WinogradKernels {
  TileTransforms squares[2], lines[5];  // shortest first
};

}  // namespace coreml_ep::cpu
