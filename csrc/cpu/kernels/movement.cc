#include "cpu/kernels/movement.h"

#include "cpu/kernels/transpose.h"

namespace coreml_ep::cpu {
namespace {

void copy_rows(const float* from, int64_t from_stride, int64_t step, float* to, int64_t to_stride,
               int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row) {
    const float* source = from + row * from_stride;
    float* target = to + row * to_stride;
    if (step == 0) {
      float element = 0;
      hwy::CopyBytes<4>(source, &element);  // it may really be an integer
      for_vectors(columns, [&](int64_t i, int64_t n) { store(splat(element), target + i, n); });
    } else {
      for_vectors(columns, [&](int64_t i, int64_t n) { store(load(source + i, n), target + i, n); });
    }
  }
}

// An image's three colours would leave a square mostly empty.
void transpose(const float* from, int64_t from_stride, float* to, int64_t to_stride, int64_t rows,
               int64_t columns) {
  int64_t i = 0;
  if (rows == 3 && to_stride == 3) {
    for (; i + kLanes <= columns; i += kLanes) {
      hn::StoreInterleaved3(load(from + i), load(from + from_stride + i), load(from + 2 * from_stride + i),
                            kF, to + 3 * i);
    }
  }
  transpose_matrix(from + i, from_stride, to + i * to_stride, to_stride, rows, columns - i);
}

}  // namespace

template <>
const MovementKernels& table_for<MovementKernels, kIsa>() {
  static constexpr MovementKernels kTable{copy_rows, transpose};
  return kTable;
}

}  // namespace coreml_ep::cpu
