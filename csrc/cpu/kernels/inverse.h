// The inversion of one matrix in place, by blocked Gauss-Jordan elimination with partial pivoting.
#pragma once

#include <cstdint>

namespace coreml_ep::cpu {

// Columns are eliminated a panel at a time. 16 of them are whole vectors at every width, and their 16 pivot
// rows stay in the first-level cache up to a size of about 500.
inline constexpr int64_t kInversePanel = 16;

// Rows are `stride` apart, a multiple of the panel, and hold zeros past `size`.
template <class T>
struct Inversion {
  T* matrix;
  int64_t size, stride;
  T* pivot_rows;   // room for kInversePanel rows
  int64_t* swaps;  // room for `size` row numbers
};

struct InverseKernels {
  void (*floats)(const Inversion<float>& inversion);
  void (*doubles)(const Inversion<double>& inversion);
};

}  // namespace coreml_ep::cpu
