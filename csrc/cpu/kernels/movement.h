// Vector copies of matrices of 4-byte elements. Strides count elements.
#pragma once

#include <cstdint>

namespace coreml_ep::cpu {

struct MovementKernels {
  // With a step of 0, each row repeats one element.
  void (*copy_rows)(const float* from, int64_t from_stride, int64_t step, float* to, int64_t to_stride,
                    int64_t rows, int64_t columns);
  // `rows` and `columns` are those of the source.
  void (*transpose)(const float* from, int64_t from_stride, float* to, int64_t to_stride, int64_t rows,
                    int64_t columns);
};

}  // namespace coreml_ep::cpu
