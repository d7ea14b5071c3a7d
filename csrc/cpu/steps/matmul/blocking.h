// Cuts the results of products with packed narrow weights into tasks.
// Threads take whole rows where there are enough, and so keep the same rows from one op to the next.
#pragma once

#include <cstdint>

namespace coreml_ep::cpu {

inline constexpr int64_t kChunkRows = 24;  // a multiple of every tile's rows
inline constexpr int64_t kMaxBlockRows = 10 * kChunkRows;

// Its columns start at a panel.
struct PanelBlock {
  int64_t group, row, rows, column, columns;
};

class PanelBlocks {
 public:
  // `groups` results of [rows, columns], where a row of the left operand has `row_bytes`.
  PanelBlocks(int64_t groups, int64_t rows, int64_t columns, int64_t row_bytes, int64_t threads);
  int64_t count() const { return groups_ * row_blocks_ * column_blocks_; }
  PanelBlock operator[](int64_t index) const;

 private:
  int64_t groups_, rows_, columns_, panel_, row_blocks_, column_blocks_;
};

}  // namespace coreml_ep::cpu
