#include "cpu/steps/matmul/blocking.h"

#include "cpu/kernels/gemm.h"
#include "cpu/machine/isa.h"

namespace coreml_ep::cpu {
namespace {

using mil::ceil_div;
using mil::round_up;

// Several tasks for each thread let the others take over a delayed thread's share.
constexpr int64_t kFloatTasksPerThread = 8, kLowpTasksPerThread = 4;

const GemmKernels& table() { return kernels<GemmKernels>(); }

// How many tasks a product is worth, if each row takes `row_work` multiply-adds.
int64_t tasks_for(int64_t rows, int64_t row_work, int64_t threads, int64_t most) {
  constexpr int64_t kMinTaskWork = 1 << 17;  // a few microseconds
  constexpr int64_t kFetchRows = 16;         // fetching a weight costs as much as multiplying this many rows
  return threads == 1 ? 1
                      : std::clamp<int64_t>(std::max(rows, kFetchRows) * row_work / kMinTaskWork, 1, most);
}

// For a weight that outgrows the cache, or too few rows to share: a block keeps its rows in cache while the
// weight's panels stream past.
void cut_both_ways(Blocking& b, int64_t row_floats, int64_t wanted, int64_t threads) {
  const auto evenly = [&](int64_t blocks, int64_t most) { return std::min(round_up(blocks, threads), most); };
  const int64_t panels = ceil_div(b.columns, panel_width());
  // Threads share the longer side, so that each of them reads only a part of the larger operand.
  const bool share_rows = b.rows > b.columns;
  b.row_blocks = ceil_div(b.rows, kLeftFloats / std::clamp<int64_t>(row_floats, 128, kSliceDepth));
  if (share_rows) b.row_blocks = evenly(b.row_blocks, ceil_div(b.rows, kChunkRows));

  // Rows that outgrow the cache are fetched again for each block of columns, so they get no spare tasks.
  const int64_t rows = ceil_div(b.rows, b.row_blocks);
  const int64_t tasks = rows * row_floats <= kLeftFloats * 3 / 2 ? wanted : std::min(wanted, threads);
  // Every slice of the depth adds to the block's results, so those must stay in cache too.
  const int64_t widest = std::max(kLeftFloats / rows, panel_width());
  b.column_blocks = std::min(std::max(ceil_div(tasks, b.row_blocks), ceil_div(b.columns, widest)), panels);
  if (wanted == 1) return;
  if (!share_rows) b.column_blocks = evenly(b.column_blocks, panels);

  // A few blocks that do not share out evenly would leave a thread idle. Cut rows further, down to two tiles.
  if (b.count() % threads != 0 && b.count() < 4 * threads)
    b.row_blocks = evenly(b.row_blocks, ceil_div(b.rows, 2 * table().tile_rows));
}

}  // namespace

int64_t panel_width() { return table().panel; }
int64_t padded_columns(int64_t columns) { return round_up(columns, table().lanes); }

Block Blocking::operator[](int64_t index) const {
  const Range down = cut(rows, index / column_blocks % row_blocks, row_blocks, row_unit);
  const Range across = cut(columns, index % column_blocks, column_blocks, panel_width());
  return {down.begin, down.size(), across.begin, across.size(), index / column_blocks / row_blocks};
}

Blocking float_blocking(int64_t m, int64_t n, int64_t k, int64_t row_floats, int64_t threads) {
  Blocking b{.rows = m, .columns = n};
  if (m == 0 || n == 0) return b;
  const int64_t wanted = tasks_for(m, k * padded_columns(n), threads, threads * kFloatTasksPerThread);
  const int64_t chunks = ceil_div(m, kChunkRows);
  if (k * n <= kLeftFloats && chunks >= std::min(wanted, 2 * threads)) {
    // The weight stays in cache, so short blocks of whole rows read and write memory in order.
    const int64_t rows = std::clamp(kLeftFloats / 4 / (row_floats + n), kChunkRows, kMaxBlockRows);
    b.row_blocks = std::min(std::max(wanted, ceil_div(m, rows)), chunks);
  } else {
    cut_both_ways(b, row_floats, wanted, threads);
  }
  // Whole chunks leave no tile short, but would make short blocks unequal.
  b.row_unit = m >= b.row_blocks * 8 * kChunkRows ? kChunkRows : table().tile_rows;
  return b;
}

Blocking lowp_blocking(int64_t groups, int64_t rows, int64_t columns, int64_t row_bytes, int64_t threads) {
  constexpr int64_t kCachedBytes = 256 << 10;  // of an operand that stays in the L2 cache
  constexpr int64_t kEpilogueWords = 8;        // a sum's epilogue costs as much as this many words of it
  Blocking b{.rows = rows, .columns = columns, .groups = groups, .row_unit = 2};
  b.row_blocks =
      ceil_div(rows, std::clamp(kCachedBytes / row_bytes, 3 * kChunkRows, kMaxBlockRows - b.row_unit));
  const int64_t panels = ceil_div(columns, panel_width());
  const int64_t wanted = tasks_for(rows, round_up(columns, 16) * (row_bytes / 4 + kEpilogueWords), threads,
                                   ceil_div(threads * kLowpTasksPerThread, groups));
  // Threads share the rows if each gets two chunks, or if there are too few panels to share.
  if (wanted > 1 && (rows >= 2 * kChunkRows * threads || panels < threads)) {
    // Every block of rows reads the whole weight, so spare blocks pay only if that stays in cache.
    const int64_t least = row_bytes * columns <= kCachedBytes ? std::min(wanted, rows / (2 * kChunkRows)) : 1;
    b.row_blocks = std::min(round_up(std::max(b.row_blocks, least), threads), ceil_div(rows, b.row_unit));
  }
  b.column_blocks = std::min(ceil_div(wanted, b.row_blocks), panels);
  return b;
}

}  // namespace coreml_ep::cpu
