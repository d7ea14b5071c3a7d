// The step that multiplies a sparse matrix by a dense one. Each thread owns some rows of the result.
#include "mil/ops/sparse_product.h"

#include <algorithm>

#include "cpu/step.h"

namespace coreml_ep::cpu {
namespace {

template <class T>
struct Product {
  int64_t stored, rows, depth, columns;
  bool is_csr, transpose;

  // Of the rows [begin, end) of the result.
  void compute(const Call& call, int64_t begin, int64_t end) const {
    const T *elements = call.in<T>(0), *y = call.in<T>(3);
    const auto *places = call.in<int64_t>(1), *starts = call.in<int64_t>(2);
    T* out = call.out<T>();
    std::fill(out + begin * columns, out + end * columns, T{0});
    const auto add = [&, p = *this](int64_t i, int64_t first, int64_t second) {
      const int64_t row = p.transpose ? second : first, k = p.transpose ? first : second;
      if (row < 0 || row >= p.rows || k < 0 || k >= p.depth) outside(first, second);
      if (row < begin || row >= end) return;
      const T factor = elements[i];
      T* __restrict sums = out + row * p.columns;
      for (int64_t n = 0; n < p.columns; ++n) sums[n] += factor * y[k * p.columns + n];
    };
    if (!is_csr) {
      for (int64_t i = 0; i < stored; ++i) add(i, places[2 * i], places[2 * i + 1]);
      return;
    }
    for (int64_t row = transpose ? 0 : begin; row < (transpose ? depth : end); ++row) {
      const int64_t first = starts[row], last = starts[row + 1];
      if (first < 0 || first > last || last > stored)
        fail("row ", row, " of a sparse matrix spans ", first, " to ", last, " of ", stored, " elements");
      for (int64_t i = first; i < last; ++i) add(i, row, places[i]);
    }
  }

  [[noreturn]] static void outside(int64_t row, int64_t column) {
    fail("a sparse matrix has an element at [", row, ", ", column, "], which is outside it");
  }
};

template <class T>
Step multiply(const Op& op) {
  const Product<T> product{op[0].count(), op.output().dim(0),       op[3].dim(0),
                           op[3].dim(1),  static_cast<bool>(op[2]), op.flag("transpose")};
  // Unless the elements are sorted by the result's rows, every share reads all of their places.
  constexpr int64_t kWorthSharing = 1 << 15, kColumnsForASecondReading = 16;
  const int64_t flops = 2 * product.stored * product.columns;
  const bool is_shared = flops > kWorthSharing && ((product.is_csr && !product.transpose) ||
                                                   product.columns >= kColumnsForASecondReading);
  const auto run = [=](const Call& call) {
    const int64_t shares = is_shared ? call.threads.count() : 1, rows = product.rows;
    call.threads.for_each(
        shares, [&](int64_t i) { product.compute(call, rows * i / shares, rows * (i + 1) / shares); });
  };
  return {.run = run, .flops = flops};
}

// Integers are computed without a sign, so that they wrap.
Step sparse_product(const Op& op) {
  const DType dtype = op[0].dtype();
  if (dtype == DType::fp32) return multiply<float>(op);
  if (dtype == DType::fp64) return multiply<double>(op);
  return mil::bits_of(dtype) == 32 ? multiply<uint32_t>(op) : multiply<uint64_t>(op);
}

const Steps kSteps{{&mil::sparse_product, sparse_product}};

}  // namespace
}  // namespace coreml_ep::cpu
