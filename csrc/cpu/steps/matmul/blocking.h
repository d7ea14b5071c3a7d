// Cuts the result of a product into blocks, each of which is one task for a thread.
#pragma once

#include "cpu/ops/window.h"

namespace coreml_ep::cpu {

// Every engine packs a weight in panels of this many columns, and pads the last panel to whole vectors.
int64_t panel_width();
int64_t padded_columns(int64_t columns);

inline constexpr int64_t kChunkRows = 24;  // a multiple of every kernel tile's rows
inline constexpr int64_t kMaxBlockRows = 10 * kChunkRows;
// An fp32 panel's slice of this depth, the next slice and this much of the left operand fit the L2 cache.
inline constexpr int64_t kSliceDepth = 512, kLeftFloats = 80 << 10;

// One of `parts` nearly equal parts of [0, size), which start at multiples of `unit`.
inline Range cut(int64_t size, int64_t part, int64_t parts, int64_t unit = 1) {
  const int64_t units = mil::ceil_div(size, unit);
  return {std::min(units * part / parts * unit, size), std::min(units * (part + 1) / parts * unit, size)};
}

// A rectangle of one group's result. Its columns start at a panel.
struct Block {
  int64_t row, rows, column, columns;
  int64_t group = 0;
};

// Blocks are numbered row by row, so a thread tends to keep the same rows from one op to the next.
struct Blocking {
  int64_t rows, columns, groups = 1;
  int64_t row_blocks = 1, column_blocks = 1;
  int64_t row_unit = 1;  // blocks start at multiples of this

  int64_t count() const { return groups * row_blocks * column_blocks; }
  Block operator[](int64_t index) const;

  template <class Task>
  void for_each(const Threads& threads, const Task& task) const {
    threads.for_each(count(), [&](int64_t i) { task((*this)[i]); });
  }
};

// For an fp32 [m, k] · [k, n]. Each further row reads `row_floats` more floats: k, unless rows overlap.
Blocking float_blocking(int64_t m, int64_t n, int64_t k, int64_t row_floats, int64_t threads);
// For low-precision and blockwise weights. No block has more than kMaxBlockRows rows.
Blocking lowp_blocking(int64_t groups, int64_t rows, int64_t columns, int64_t row_bytes, int64_t threads);

}  // namespace coreml_ep::cpu
