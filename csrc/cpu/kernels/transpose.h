// Transposing a matrix of floats in squares of one vector's width, held in registers.
#pragma once

#include "cpu/kernels/simd.h"

namespace coreml_ep::cpu {
namespace {

// Zipping the two halves of the list of rows, once for each bit of the lane count, transposes it.
HWY_INLINE void transpose_square(const float* from, int64_t from_stride, float* to, int64_t to_stride,
                                 int64_t rows, int64_t columns) {
  Vec v[kLanes], zipped[kLanes];
#pragma GCC unroll 16
  for (int64_t i = 0; i < kLanes; ++i) v[i] = i < rows ? load(from + i * from_stride, columns) : splat(0);
#pragma GCC unroll 4
  for (int64_t round = 1; round < kLanes; round *= 2) {
#pragma GCC unroll 8
    for (int64_t i = 0; i < kLanes / 2; ++i) {
      zipped[2 * i] = hn::InterleaveWholeLower(kF, v[i], v[i + kLanes / 2]);
      zipped[2 * i + 1] = hn::InterleaveWholeUpper(kF, v[i], v[i + kLanes / 2]);
    }
#pragma GCC unroll 16
    for (int64_t i = 0; i < kLanes; ++i) v[i] = zipped[i];
  }
#pragma GCC unroll 16
  for (int64_t i = 0; i < kLanes; ++i) {
    if (i < columns) store(v[i], to + i * to_stride, rows);
  }
}

// `rows` and `columns` are those of the source.
HWY_MAYBE_UNUSED inline void transpose_matrix(const float* from, int64_t from_stride, float* to,
                                              int64_t to_stride, int64_t rows, int64_t columns) {
  for (int64_t column = 0; column < columns; column += kLanes) {
    for (int64_t row = 0; row < rows; row += kLanes) {
      const float* source = from + row * from_stride + column;
      float* target = to + column * to_stride + row;
      if (row + kLanes <= rows && column + kLanes <= columns) {
        transpose_square(source, from_stride, target, to_stride, kLanes, kLanes);
      } else {
        transpose_square(source, from_stride, target, to_stride, rows - row, columns - column);
      }
    }
  }
}

}  // namespace
}  // namespace coreml_ep::cpu
