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

// Two to four rows or columns, such as an image's colours, would leave a square mostly empty. These two take
// such a matrix in whole vectors along its long side, and return how far they came. The last vector may
// overlap the one before it.
template <class T>
int64_t interleave(const T* from, int64_t stride, T* target, int64_t ways, int64_t length) {
  constexpr hn::ScalableTag<T> kTag;
  constexpr int64_t kStep = hn::MaxLanes(kTag);
  if (length < kStep) return 0;
  for (int64_t next = 0; next < length; next += kStep) {
    const int64_t i = HWY_MIN(next, length - kStep);
    T* to = target + ways * i;
    const auto row = [&](int64_t r) { return hn::LoadU(kTag, from + r * stride + i); };
    if (ways == 2) hn::StoreInterleaved2(row(0), row(1), kTag, to);
    if (ways == 3) hn::StoreInterleaved3(row(0), row(1), row(2), kTag, to);
    if (ways == 4) hn::StoreInterleaved4(row(0), row(1), row(2), row(3), kTag, to);
  }
  return length;
}

template <class T>
int64_t separate(const T* source, T* to, int64_t stride, int64_t ways, int64_t length) {
  constexpr hn::ScalableTag<T> kTag;
  constexpr int64_t kStep = hn::MaxLanes(kTag);
  if (length < kStep) return 0;
  for (int64_t next = 0; next < length; next += kStep) {
    const int64_t i = HWY_MIN(next, length - kStep);
    const T* from = source + ways * i;
    auto a = hn::Zero(kTag), b = a, c = a, d = a;
    if (ways == 2) hn::LoadInterleaved2(kTag, from, a, b);
    if (ways == 3) hn::LoadInterleaved3(kTag, from, a, b, c);
    if (ways == 4) hn::LoadInterleaved4(kTag, from, a, b, c, d);
    hn::StoreU(a, kTag, to + i);
    hn::StoreU(b, kTag, to + stride + i);
    if (ways > 2) hn::StoreU(c, kTag, to + 2 * stride + i);
    if (ways > 3) hn::StoreU(d, kTag, to + 3 * stride + i);
  }
  return length;
}

template <class T>
void transpose(const void* source, int64_t from_stride, void* target, int64_t to_stride, int64_t rows,
               int64_t columns) {
  const auto* from = static_cast<const T*>(source);
  auto* to = static_cast<T*>(target);
  int64_t row = 0, column = 0;
  if (rows == to_stride && rows >= 2 && rows <= 4) {
    column = interleave(from, from_stride, to, rows, columns);
  } else if (columns == from_stride && columns >= 2 && columns <= 4) {
    row = separate(from, to, to_stride, columns, rows);
  }
  transpose_matrix(from + row * from_stride + column, from_stride, to + column * to_stride + row, to_stride,
                   rows - row, columns - column);
}

}  // namespace

template <>
const MovementKernels& table_for<MovementKernels, kIsa>() {
  static constexpr MovementKernels kTable{copy_rows,
                                          {transpose<uint8_t>, transpose<uint16_t>, transpose<float>}};
  return kTable;
}

}  // namespace coreml_ep::cpu
