#include "cpu/steps/matmul/blocking.h"

#include "cpu/kernels/lowp.h"
#include "cpu/machine/isa.h"
#include "mil/types.h"

namespace coreml_ep::cpu {
namespace {

using mil::ceil_div;

constexpr int64_t kRowUnit = 2;
constexpr int64_t kCachedBytes = 256 << 10;  // of an operand that stays in the second-level cache
constexpr int64_t kMinTaskWords = 1 << 17;   // a few microseconds
constexpr int64_t kTasksPerThread = 4;       // so that a delayed thread's share can be taken over

int64_t cut(int64_t size, int64_t unit, int64_t part, int64_t parts) {
  return std::min(ceil_div(size, unit) * part / parts * unit, size);
}

}  // namespace

PanelBlocks::PanelBlocks(int64_t groups, int64_t rows, int64_t columns, int64_t row_bytes, int64_t threads)
    : groups_(groups),
      rows_(rows),
      columns_(columns),
      panel_(kernels<SumKernels>().panel),
      row_blocks_(
          ceil_div(rows, std::clamp(kCachedBytes / row_bytes, 3 * kChunkRows, kMaxBlockRows - kRowUnit))) {
  const int64_t panels = ceil_div(columns, panel_);
  // Fetching a weight costs as much as multiplying it with some 16 rows, and the epilogue as 8 words.
  const int64_t work = std::max<int64_t>(rows, 16) * mil::round_up(columns, 16) * (row_bytes / 4 + 8);
  const int64_t most = threads == 1 ? 1 : ceil_div(threads * kTasksPerThread, groups);
  const int64_t wanted = std::clamp<int64_t>(work / kMinTaskWords, 1, most);
  if (wanted > 1 && (rows >= 2 * kChunkRows * threads || panels < threads)) {
    const bool weight_stays = row_bytes * columns <= kCachedBytes;
    const int64_t least = weight_stays ? std::min(wanted, rows / (2 * kChunkRows)) : 1;
    row_blocks_ = std::min(mil::round_up(std::max(row_blocks_, least), threads), ceil_div(rows, kRowUnit));
  }
  column_blocks_ = std::min(ceil_div(wanted, row_blocks_), panels);
}

PanelBlock PanelBlocks::operator[](int64_t index) const {
  const int64_t i = index / column_blocks_ % row_blocks_, j = index % column_blocks_;
  const int64_t row = cut(rows_, kRowUnit, i, row_blocks_), column = cut(columns_, panel_, j, column_blocks_);
  return {index / column_blocks_ / row_blocks_, row, cut(rows_, kRowUnit, i + 1, row_blocks_) - row, column,
          cut(columns_, panel_, j + 1, column_blocks_) - column};
}

}  // namespace coreml_ep::cpu
