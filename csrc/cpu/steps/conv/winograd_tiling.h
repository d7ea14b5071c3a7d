// How Winograd convolution cuts its output into tiles, and which length of tile costs least.
#pragma once

#include "cpu/kernels/winograd.h"
#include "cpu/ops/product.h"

namespace coreml_ep::cpu {

// The tiles along one axis. With dilation d, each d neighbouring tiles interleave their positions.
struct TileAxis {
  WindowAxis axis;
  int64_t outputs = 1;

  struct Cursor {
    int64_t first, phase;  // a tile's first output, and its place among the d
  };
  Cursor at(int64_t tile) const {
    return {tile / axis.dilation * outputs * axis.dilation + tile % axis.dilation, tile % axis.dilation};
  }
  // Goes to the next tile, and tells whether it had to start again.
  bool advance(Cursor& cursor) const {
    ++cursor.first;
    if (++cursor.phase == axis.dilation) cursor = {cursor.first + (outputs - 1) * axis.dilation, 0};
    if (cursor.first < axis.out) return false;
    cursor = {0, 0};
    return true;
  }

  int64_t count() const {
    const int64_t span = outputs * axis.dilation;
    return axis.out / span * axis.dilation + std::min(axis.out % span, axis.dilation);
  }
  Range outputs_inside(int64_t first) const { return inside(first, axis.dilation, outputs, axis.out); }
  Range inputs_inside(int64_t first) const {
    return inside(first - axis.pad, axis.dilation, outputs + axis.kernel - 1, axis.in);
  }
};

struct Tiling {
  const TileTransforms* transforms;
  TileAxis down, across;
  int64_t tiles, planes, taps;
  int64_t inputs, outputs, fold;  // of each plane's product
  bool keeps_weight;              // the transformed weight is kept, and not made on every run
};

// For a conv_last; or nothing if multiplying directly is expected to be faster.
std::optional<Tiling> best_tiling(const Product& product);

}  // namespace coreml_ep::cpu
