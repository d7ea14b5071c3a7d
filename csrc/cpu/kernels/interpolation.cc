#include "cpu/kernels/interpolation.h"

#include "cpu/kernels/simd.h"

namespace coreml_ep::cpu {
namespace {

// Slices of one element: the lanes are neighbouring points.
void across_points(const InterpolationTable& table, const float* x, int64_t begin, int64_t end, float* out) {
  const hn::RebindToSigned<Floats> ints;
  for_vectors(end - begin, [&](int64_t offset, int64_t count) {
    Vec sum = splat(0);
    for (int64_t t = 0, at = begin + offset; t < table.terms; ++t, at += table.points) {
      const Vec values = hn::GatherIndex(kF, x, hn::LoadN(ints, table.indices + at, count));
      sum = hn::MulAdd(values, load(table.weights + at, count), sum);
    }
    store(sum, out + begin + offset, count);
  });
}

// Slices of at most one vector: the sum stays in a register.
void short_slices(const InterpolationTable& table, const float* x, int64_t width, int64_t begin, int64_t end,
                  float* out) {
  for (int64_t point = begin; point < end; ++point) {
    Vec sum = splat(0);
    for (int64_t t = 0, at = point; t < table.terms; ++t, at += table.points) {
      sum = hn::MulAdd(load(x + table.indices[at] * width, width), splat(table.weights[at]), sum);
    }
    store(sum, out + point * width, width);
  }
}

void interpolate(const InterpolationTable& table, const float* x, int64_t width, int64_t begin, int64_t end,
                 float* out) {
  if (width == 1) return across_points(table, x, begin, end, out);
  if (width <= kLanes) return short_slices(table, x, width, begin, end, out);
  for (int64_t point = begin; point < end; ++point) {
    float* row = out + point * width;
    // Two terms at a time, which for linear resizing is a single pass over the row.
    for (int64_t t = 0; t < table.terms; t += 2) {
      const bool pair = t + 1 < table.terms;
      const int64_t at = t * table.points + point, next = pair ? at + table.points : at;
      const float *first = x + table.indices[at] * width, *second = x + table.indices[next] * width;
      const Vec first_weight = splat(table.weights[at]), second_weight = splat(table.weights[next]);
      for_vectors(width, [&](int64_t i, int64_t count) {
        const Vec sum = hn::MulAdd(load(first + i, count), first_weight, t ? load(row + i, count) : splat(0));
        store(pair ? hn::MulAdd(load(second + i, count), second_weight, sum) : sum, row + i, count);
      });
    }
  }
}

}  // namespace

template <>
const InterpolationKernels& table_for<InterpolationKernels, kIsa>() {
  static constexpr InterpolationKernels table{interpolate};
  return table;
}

}  // namespace coreml_ep::cpu
