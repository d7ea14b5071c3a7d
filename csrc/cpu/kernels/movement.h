// Vector copies of matrices. Strides count elements.
#pragma once

#include <cstdint>

namespace coreml_ep::cpu {

struct MovementKernels {
  // For any elements of 4 bytes. With a step of 0, each row repeats one element.
  void (*copy_rows)(const float* from, int64_t from_stride, int64_t step, float* to, int64_t to_stride,
                    int64_t rows, int64_t columns);
  // For elements of 1, 2 and 4 bytes. `rows` and `columns` are those of the source.
  void (*transpose[3])(const void* from, int64_t from_stride, void* to, int64_t to_stride, int64_t rows,
                       int64_t columns);
};

}  // namespace coreml_ep::cpu
