#include "cpu/steps/matmul/gemm.h"

#include "cpu/kernels/gemm.h"
#include "cpu/machine/isa.h"
#include "cpu/steps/matmul/thin.h"

namespace coreml_ep::cpu {
namespace {

using mil::ceil_div;
using mil::round_up;

// A slice of a panel this deep, the next one and a block of the left operand share the second-level cache.
constexpr int64_t kMaxDepth = 512;
constexpr int64_t kLeftFloats = 80 << 10;
constexpr int64_t kResidentFloats = 32 << 10;
constexpr int64_t kFetchDistance = 1024;   // floats: a page, since the hardware does not look past one
constexpr int64_t kStreams = 16;           // rows of an unpacked matrix that the hardware can fetch ahead in
constexpr int64_t kRowUnit = 24;           // a multiple of every tile's rows
constexpr int64_t kMinTaskWork = 1 << 17;  // multiply-adds; a few microseconds
constexpr int64_t kTasksPerThread = 8;     // so that a delayed thread's share can be taken over

const GemmKernels& table() { return kernels<GemmKernels>(); }

// The row of a packed filter that holds element `i` of the raw one.
int64_t row_of(int64_t i, int64_t taps, int64_t k) { return i % taps * (k / taps) + i / taps; }

void unpack(const float* packed, bool transposed, int64_t taps, int64_t k, int64_t n, float* out) {
  for (int64_t first = 0; first < n; first += panel_width()) {
    const int64_t columns = std::min(panel_width(), n - first), width = round_up(columns, table().lanes);
    for (int64_t i = 0; i < k; ++i) {
      const float* row = packed + first * k + row_of(i, taps, k) * width;
      for (int64_t j = 0; j < columns; ++j)
        out[transposed ? (first + j) * k + i : i * n + first + j] = row[j];
    }
  }
}

// A range of the summed axis: whole taps, or a part of one.
struct Slice {
  int64_t tap, taps, offset, depth;
};

class Slices {
 public:
  explicit Slices(const Gemm& g, int64_t limit)
      : taps_(g.taps), run_(taps_ == 1 ? g.k : g.k / taps_), depth_(run_) {
    if (g.k <= limit) {
      taps_at_once_ = taps_;
    } else if (run_ > limit) {
      depth_ = round_up(ceil_div(run_, ceil_div(run_, limit)), 16);
    } else {
      taps_at_once_ = ceil_div(taps_, ceil_div(taps_, limit / run_));
    }
  }
  Slice at(int64_t tap, int64_t offset) const {
    return {tap, std::min(taps_at_once_, taps_ - tap), offset, std::min(depth_, run_ - offset)};
  }
  // Has no taps after the last.
  Slice after(const Slice& s) const {
    return s.offset + s.depth < run_ ? at(s.tap, s.offset + s.depth) : at(s.tap + s.taps, 0);
  }
  int64_t start(const Slice& s) const { return s.tap * run_ + s.offset; }

 private:
  int64_t taps_, run_, depth_, taps_at_once_ = 1;
};

// Small weights stay in cache from block to block, and then it is the left operand that is waited for.
std::span<const float> input_to_fetch(const Gemm& g, const Block& block) {
  if (!g.streamed || g.k * g.n > kResidentFloats || block.columns == 0) return {};
  const int64_t row = block.row + block.rows, rows = std::min(block.rows, g.m - row);
  if (rows == 0 || g.runs || g.a_stride != g.k) return g.next_input;
  return {g.a + row * g.k, static_cast<size_t>(rows * g.k)};
}

}  // namespace

int64_t panel_width() { return table().panel; }

int64_t packed_size(int64_t k, int64_t n) { return k * round_up(n, table().lanes); }

void pack(const float* b, int64_t stride, bool transposed, int64_t k, int64_t n, float* out,
          const Threads& threads) {
  const int64_t panel = panel_width(), k_stride = transposed ? 1 : stride, n_stride = transposed ? stride : 1;
  threads.for_ranges(ceil_div(n, panel), 2 * k * panel, [&](int64_t begin, int64_t end) {
    for (int64_t first = begin * panel; first < end * panel; first += panel) {
      table().pack(b + first * n_stride, k_stride, n_stride, k, std::min(panel, n - first), out + first * k);
    }
  });
}

void pack_filters(const float* filters, int64_t taps, int64_t k, int64_t n, float* out) {
  if (taps == 1) return pack(filters, k, true, k, n, out);
  auto* panel = reinterpret_cast<float*>(thread_scratch(k * panel_width() * sizeof(float)));
  for (int64_t first = 0; first < n; first += panel_width()) {
    const int64_t columns = std::min(panel_width(), n - first), width = round_up(columns, table().lanes);
    pack(filters + first * k, k, true, k, columns, panel);
    for (int64_t i = 0; i < k; ++i) {
      std::copy_n(panel + i * width, width, out + first * k + row_of(i, taps, k) * width);
    }
  }
}

PackedWeight pack_constant(const mil::ConstantRef& constant, bool transposed, int64_t k, int64_t n,
                           int64_t taps) {
  const mil::Key key("gemm", taps, transposed, k, n);
  const int64_t size = packed_size(k, n),
                matrices = k * n == 0 ? 0 : constant->size() / sizeof(float) / (k * n);
  bool made = false;
  PackedWeight weight = constant->derived<float>(key, [&] {
    const mil::Bytes bytes = constant->bytes();
    const auto* raw = reinterpret_cast<const float*>(bytes.get());
    auto packed = allocate_weight(matrices * size);
    for (int64_t i = 0; i < matrices; ++i) {
      float* out = packed.get() + i * size;
      transposed ? pack_filters(raw + i * k * n, taps, k, n, out)
                 : pack(raw + i * k * n, n, false, k, n, out);
    }
    made = true;
    return packed;
  });
  if (made) {
    constant->release([=](std::byte* out) {
      for (int64_t i = 0; i < matrices; ++i) {
        unpack(weight.get() + i * size, transposed, taps, k, n, reinterpret_cast<float*>(out) + i * k * n);
      }
    });
  }
  return weight;
}

std::shared_ptr<float> allocate_weight(int64_t count) {
  return std::reinterpret_pointer_cast<float>(
      mil::allocate(count * sizeof(float), mil::Placement::side_by_side));
}

void Epilogue::afterwards(float* result, int64_t stride, int64_t rows, int64_t columns) const {
  using enum Activation::Kind;
  if (activation.kind == none || activation.kind == relu || activation.kind == clip) return;
  const auto apply = kernels<ElementwiseKernels>().activate;
  if (columns == stride) return apply(activation, result, result, rows * columns);
  for (int64_t i = 0; i < rows; ++i, result += stride) apply(activation, result, result, columns);
}

void multiply(const Gemm& g, const Block& block) {
  if (block.rows == 0) return;
  if (g.fold > 1) return multiply_folded(g, block);
  const GemmKernels& kernel = table();
  const int64_t end = block.column + block.columns;
  // A single tile uses nothing twice, so it reads each panel from end to end.
  const bool one_tile = block.rows <= kernel.tile_rows;
  const Slices slices(g, g.b_stride > 0 ? kStreams : one_tile ? g.k : kMaxDepth);
  const auto width = [&](int64_t column) {
    return std::min(kernel.panel, (g.n - column + kernel.lanes - 1) & -kernel.lanes);
  };
  const auto weights = [&](int64_t column, const Slice& slice) {
    if (g.b_stride > 0) return g.b + column + slices.start(slice) * g.b_stride;
    return g.b + column * g.k + slices.start(slice) * width(column);
  };

  const std::span<const float> next_input = input_to_fetch(g, block);
  const int64_t share =
      next_input.empty() ? 0 : std::ssize(next_input) / ceil_div(block.columns, kernel.panel);

  PanelProduct p{.rows = block.rows,
                 .a_stride = g.a_stride,
                 .runs_stride = g.m,
                 .padding = g.padding,
                 .c_stride = g.c_stride};
  for (Slice slice = slices.at(0, 0), next; slice.taps > 0; slice = next) {
    next = slices.after(slice);
    const bool first = slices.start(slice) == 0, last = next.taps == 0;
    if (g.runs) {
      p.runs = g.runs + slice.tap * g.m + block.row;
      p.run_offset = g.run_offset + slice.offset;
    } else {
      p.a = g.a + block.row * g.a_stride + slice.offset;
    }
    p.taps = slice.taps;
    p.depth = slice.depth;
    for (int64_t column = block.column; column < end; column += kernel.panel) {
      p.columns = std::min(kernel.panel, end - column);
      p.b = weights(column, slice);
      p.b_stride = g.b_stride > 0 ? g.b_stride : width(column);
      p.c = g.c + block.row * g.c_stride + column;
      p.finish = g.epilogue.at(block.row, column).in_registers();
      p.residual_stride = first ? g.epilogue.residual_stride : g.c_stride;
      if (!first) {
        p.finish.bias = nullptr;
        p.finish.residual = p.c;
      }
      if (!last) {
        p.finish.low = -kUnbounded;
        p.finish.high = kUnbounded;
      }
      if (share > 0) {
        p.upcoming = next_input.data() + (column - block.column) / kernel.panel * share;
        p.upcoming_count = first ? share : 0;
      } else if (g.streamed) {
        p.upcoming = one_tile                      ? p.b + kFetchDistance
                     : column + kernel.panel < end ? weights(column + kernel.panel, slice)
                     : last                        ? g.b + packed_size(g.k, end)
                                                   : weights(block.column, next);
        p.upcoming_count = p.taps * p.depth * p.b_stride;
      }
      kernel.multiply(p);
    }
  }
  g.epilogue.afterwards(g.c + block.row * g.c_stride + block.column, g.c_stride, block.rows, block.columns);
}

Blocking::Blocking(int64_t m, int64_t n, int64_t k, int64_t row_floats, int threads) : m_(m), n_(n) {
  if (m == 0 || n == 0) return;
  const int64_t panels = ceil_div(n, panel_width()), units = ceil_div(m, kRowUnit);
  // Fetching a weight costs as much as multiplying it with some 16 rows.
  const int64_t worthwhile =
      std::max<int64_t>(std::max<int64_t>(m, 16) * packed_size(k, n) / kMinTaskWork, 1);
  const int64_t wanted = threads == 1 ? 1 : std::min(worthwhile, threads * kTasksPerThread);
  const auto even = [&](int64_t count, int64_t limit) { return std::min(round_up(count, threads), limit); };
  if (k * n <= kLeftFloats && units >= std::min<int64_t>(wanted, 2 * threads)) {
    // The weights stay in cache, so short blocks of whole rows read and write memory in order.
    const int64_t rows = std::clamp<int64_t>(kLeftFloats / 4 / (row_floats + n), kRowUnit, 10 * kRowUnit);
    row_blocks_ = std::min(std::max(wanted, ceil_div(m, rows)), units);
    return;
  }
  const int64_t depth = std::clamp<int64_t>(row_floats, 128, kMaxDepth);
  row_blocks_ = ceil_div(m, kLeftFloats / depth);
  rows_first_ = m > n;
  if (rows_first_) row_blocks_ = even(row_blocks_, units);
  // A block of the left operand that outgrows the cache is read again for each block of columns.
  const bool left_stays = ceil_div(m, row_blocks_) * row_floats <= kLeftFloats * 3 / 2;
  const int64_t tasks = left_stays ? wanted : std::min<int64_t>(wanted, threads);
  const int64_t widest = std::max(kLeftFloats / ceil_div(m, row_blocks_), panel_width());
  column_blocks_ = std::min(std::max(ceil_div(tasks, row_blocks_), ceil_div(n, widest)), panels);
  if (wanted == 1) return;
  if (!rows_first_) column_blocks_ = even(column_blocks_, panels);
  if (count() < threads || (count() % threads != 0 && count() < 4 * threads)) {
    row_blocks_ = even(row_blocks_, ceil_div(m, 2 * table().tile_rows));
  }
}

Block Blocking::operator[](int64_t index) const {
  const int64_t i = rows_first_ ? index / column_blocks_ : index / column_blocks_ % row_blocks_;
  const int64_t j = index % column_blocks_;
  const int64_t unit = m_ >= row_blocks_ * kRowUnit * 8 ? kRowUnit : table().tile_rows;
  const auto cut = [](int64_t size, int64_t unit, int64_t part, int64_t parts) {
    return std::min(ceil_div(size, unit) * part / parts * unit, size);
  };
  const int64_t row = cut(m_, unit, i, row_blocks_), column = cut(n_, panel_width(), j, column_blocks_);
  return {row, cut(m_, unit, i + 1, row_blocks_) - row, column,
          cut(n_, panel_width(), j + 1, column_blocks_) - column};
}

void multiply(const Gemm& gemm) {
  if (gemm.m * std::min(gemm.k, kMaxDepth) <= kLeftFloats) return multiply(gemm, {0, gemm.m, 0, gemm.n});
  multiply(gemm, Threads());
}

void multiply(const Gemm& gemm, const Threads& threads) {
  const Blocking blocks(gemm.m, gemm.n, gemm.k, gemm.k, threads.count());
  if (blocks.count() == 1) return multiply(gemm, blocks[0]);
  threads.for_each(blocks.count(), [&](int64_t i) { multiply(gemm, blocks[i]); });
}

}  // namespace coreml_ep::cpu
