// The transforms of one square tile for 3×3 convolution, F(2×2, 3×3) and F(4×4, 3×3), with channels last.
#pragma once

#include <cstdint>

#include "cpu/kernels/finish.h"

namespace coreml_ep::cpu {

// F(4, 3) evaluates at 0, these, their negatives and infinity. They round less than 1 and 2 would.
inline constexpr float kNearPoint = 0.625F, kFarPoint = 1.5F;

// The part of a tile that lies inside its image.
struct SquareTile {
  int64_t origin;                 // the offset of its first position, which may be outside
  int64_t row_step, column_step;  // in floats
  int64_t top, bottom, left, right;
  int64_t channels;
};

// Both take the planes of a tile as `plane_step` floats apart, each padded to whole vectors.
struct SquareTransforms {
  void (*forward)(const SquareTile& tile, const float* x, float* planes, int64_t plane_step);
  void (*backward)(const SquareTile& tile, const float* planes, int64_t plane_step, const Finish& finish,
                   float* out);
};

struct WinogradKernels {
  SquareTransforms two, four;
};

}  // namespace coreml_ep::cpu
