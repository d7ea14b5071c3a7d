// A tile's transform has one value for each plane and channel. Each plane is then a matrix product with
// one row for each tile. Many tiles go through all three stages in blocks that stay in a core's cache; if
// they are too few for that, the threads share each stage, so that every weight is fetched only once.
#include "cpu/winograd.h"

#include "cpu/channels_last.h"
#include "cpu/isa.h"
#include "cpu/kernels/winograd.h"
#include "cpu/narrow.h"
#include "cpu/winograd_weights.h"

namespace coreml_ep::cpu {
namespace {

using mil::ceil_div;
using mil::round_up;

constexpr int64_t kLine = 16;  // floats in a cache line
constexpr int64_t kBlockFloats =
    64 << 10;                        // of transformed tiles; input, output and weights need the cache too
constexpr int64_t kLeastBlock = 36;  // tiles that hide the fetching of a weight
constexpr int64_t kFetchCost = 20;   // a weight from memory, in multiply-adds
constexpr int64_t kMoveCost = 10;    // a float into or out of a plane, likewise

// The tiles along one axis. With dilation d, each d neighbouring tiles interleave their positions.
struct TileAxis {
  WindowAxis axis;
  int64_t outputs = 1;

  struct Cursor {
    int64_t first, phase;  // a tile's first output, and its place among the d
  };
  Cursor at(int64_t tile) const {
    return {tile / axis.dilation * outputs * axis.dilation + tile % axis.dilation, tile % axis.dilation};
  }
  // Goes to the next tile, and tells whether it had to start again.
  bool advance(Cursor& cursor) const {
    ++cursor.first;
    if (++cursor.phase == axis.dilation) cursor = {cursor.first + (outputs - 1) * axis.dilation, 0};
    if (cursor.first < axis.out) return false;
    cursor = {0, 0};
    return true;
  }

  int64_t count() const {
    const int64_t span = outputs * axis.dilation;
    return axis.out / span * axis.dilation + std::min(axis.out % span, axis.dilation);
  }
  Range outputs_inside(int64_t first) const { return inside(first, axis.dilation, outputs, axis.out); }
  Range inputs_inside(int64_t first) const {
    return inside(first - axis.pad, axis.dilation, outputs + axis.kernel - 1, axis.in);
  }
};

struct Tiling {
  const TileTransforms* transforms;
  bool square;
  int64_t images, inputs, outputs, fold, planes;
  TileAxis down, across;

  Tiling(const Op& op, const Window& w, const TileTransforms& transforms)
      : transforms(&transforms),
        square(w.height.kernel > 1),
        images(op[kInput].dim(0) * w.depth.in),
        inputs(op[kInput].dim(-1)),
        outputs(op[kWeight].dim(0)),
        fold(fold_for(inputs, outputs)),
        planes(int64_t{products_for(transforms.inputs)} * (square ? transforms.inputs : 1)),
        down{w.height, square ? transforms.inputs - w.height.kernel + 1 : 1},
        across{w.width, transforms.inputs - w.width.kernel + 1} {}

  int64_t tiles() const { return images * down.count() * across.count(); }
  // In multiply-adds.
  int64_t cost() const {
    const int64_t product = folded_size(inputs, outputs, fold);
    return planes * (tiles() * (product + kMoveCost * (inputs + outputs)) + kFetchCost * product);
  }
};

class Winograd {
 public:
  Winograd(const Op& op, const Tiling& tiling)
      : t_(tiling),
        epilogue_(op),
        weight_(transformed_weight(op[kWeight], t_.transforms->inputs, t_.square, t_.fold)),
        tiles_(t_.tiles()),
        across_(t_.across.count()),
        down_(t_.down.count()),
        in_stride_(round_up(t_.inputs, kLine)),
        out_stride_(round_up(t_.outputs, kLine)),
        block_(std::max(kBlockFloats / (t_.planes * std::max(in_stride_, out_stride_)), kLeastBlock)) {}

  Step step(int64_t flops) const {
    const int64_t floats = t_.planes * (plane_step(tiles_, in_stride_) + plane_step(tiles_, out_stride_));
    return {.run = *this,
            .scratch_bytes = shares_stages() ? floats * sizeof(float) : 0,
            .packed = 1U << kWeight,
            .overwrite = epilogue_.overwrite(),
            .flops = flops};
  }

  void operator()(const Call& call) const {
    if (shares_stages()) return run_in_stages(call);
    const int64_t blocks = std::min(round_up(ceil_div(tiles_, block_), call.threads.count()), tiles_);
    call.threads.for_each(
        blocks, [&](int64_t i) { run_block(call, {tiles_ * i / blocks, tiles_ * (i + 1) / blocks}); });
  }

 private:
  bool shares_stages() const { return tiles_ < 2 * kLeastBlock; }

  // An odd number of lines, so that the planes of one tile fall into different cache sets.
  static int64_t plane_step(int64_t tiles, int64_t stride) { return tiles * stride | kLine; }

  // Each plane's product takes the place of the plane before it.
  void run_block(const Call& call, Range tiles) const {
    const int64_t step = plane_step(tiles.size(), std::max(in_stride_, out_stride_));
    auto* planes = reinterpret_cast<float*>(thread_scratch((t_.planes + 1) * step * sizeof(float)));
    forward(call, tiles, planes + step, step);
    for (int64_t p = 0; p < t_.planes; ++p)
      multiply(product(p, tiles.size(), planes + (p + 1) * step, planes + p * step));
    backward(call, tiles, planes, step);
  }

  void run_in_stages(const Call& call) const {
    const int64_t in_step = plane_step(tiles_, in_stride_), out_step = plane_step(tiles_, out_stride_);
    auto* in = reinterpret_cast<float*>(call.scratch);
    float* out = in + t_.planes * in_step;
    call.threads.for_ranges(tiles_, 4 * t_.planes * t_.inputs, [&](int64_t begin, int64_t end) {
      forward(call, {begin, end}, in + begin * in_stride_, in_step);
    });
    call.threads.for_each(
        t_.planes, [&](int64_t p) { multiply(product(p, tiles_, in + p * in_step, out + p * out_step)); });
    call.threads.for_ranges(tiles_, 4 * t_.planes * t_.outputs, [&](int64_t begin, int64_t end) {
      backward(call, {begin, end}, out + begin * out_stride_, out_step);
    });
  }

  Gemm product(int64_t plane, int64_t rows, const float* in, float* out) const {
    return {.m = rows,
            .n = t_.outputs,
            .k = t_.inputs,
            .a = in,
            .a_stride = in_stride_,
            .b = weight_.get() + plane * packed_size(t_.inputs, t_.outputs),
            .c = out,
            .c_stride = out_stride_,
            .fold = t_.fold,
            .streamed = true};
  }

  // Calls visit(image, row, column) with the first output of each tile.
  template <class Visit>
  void for_tiles(Range tiles, const Visit& visit) const {
    int64_t image = tiles.begin / across_ / down_;
    TileAxis::Cursor row = t_.down.at(tiles.begin / across_ % down_),
                     column = t_.across.at(tiles.begin % across_);
    for (int64_t i = 0; i < tiles.size(); ++i) {
      visit(image, row.first, column.first);
      if (t_.across.advance(column) && t_.down.advance(row)) ++image;
    }
  }

  Tile tile_in(int64_t width, int64_t channels, int64_t plane_step) const {
    const int64_t column_step = t_.across.axis.dilation * channels;
    return {.row_step = t_.down.axis.dilation * width * channels,
            .column_step = column_step,
            .channels = channels,
            .plane_step = plane_step,
            .ahead = column_step * t_.across.outputs};
  }

  static void place(Tile& tile, int64_t position, Range rows, Range columns) {
    tile.origin = position * tile.channels;
    tile.top = rows.begin;
    tile.bottom = rows.end;
    tile.left = columns.begin;
    tile.right = columns.end;
  }

  void forward(const Call& call, Range tiles, float* planes, int64_t step) const {
    const WindowAxis &h = t_.down.axis, &w = t_.across.axis;
    Tile tile = tile_in(w.in, t_.inputs, step);
    for_tiles(tiles, [&](int64_t image, int64_t row, int64_t column) {
      place(tile, (image * h.in + row - h.pad) * w.in + column - w.pad, t_.down.inputs_inside(row),
            t_.across.inputs_inside(column));
      t_.transforms->forward(tile, call.in(kInput), planes);
      planes += in_stride_;
    });
  }

  void backward(const Call& call, Range tiles, const float* planes, int64_t step) const {
    const WindowAxis &h = t_.down.axis, &w = t_.across.axis;
    const Epilogue epilogue = epilogue_(call, t_.outputs);
    const Finish finish = epilogue.in_registers();
    Tile tile = tile_in(w.out, t_.outputs, step);
    for_tiles(tiles, [&](int64_t image, int64_t row, int64_t column) {
      place(tile, (image * h.out + row) * w.out + column, t_.down.outputs_inside(row),
            t_.across.outputs_inside(column));
      t_.transforms->backward(tile, t_.across.outputs, planes, finish, call.out());
      for (int64_t i = 0; i < tile.bottom; ++i) {
        epilogue.afterwards(call.out() + tile.origin + i * tile.row_step, tile.column_step, tile.right,
                            tile.channels);
      }
      planes += out_stride_;
    });
  }

  Tiling t_;
  EpilogueOf epilogue_;
  PackedWeight weight_;
  int64_t tiles_, across_, down_;
  int64_t in_stride_, out_stride_;  // of a tile within a plane
  int64_t block_;                   // tiles
};

std::span<const TileTransforms> transforms_for(const Window& w) {
  if (!w.depth.is_identity() || w.height.stride > 1 || w.width.stride > 1 || w.width.kernel == 1) return {};
  const WinogradKernels& all = kernels<WinogradKernels>();
  if (w.height.is_identity()) return all.lines;
  if (w.height.kernel == w.width.kernel && w.width.kernel % 2 == 1) return all.squares;
  return {};
}

}  // namespace

std::optional<Step> winograd(const Op& op) {
  const Value weight = op[kWeight];
  if (!weight.constant() || op.integer("groups") > 1 || weight.dim(1) < kLine) return std::nullopt;
  const Window w = window_of(op);
  const int64_t positions = op[kInput].dim(0) * w.out_count();
  // A further form of the weight costs memory, so the gain must be clear.
  const int64_t tap_cost = folded_size(weight.dim(1), weight.dim(0), fold_for(weight.dim(1), weight.dim(0)));
  int64_t least = (positions + kFetchCost) * w.taps() * tap_cost * 7 / 8;
  std::optional<Tiling> best;
  for (const TileTransforms& transforms : transforms_for(w)) {
    if (transforms.inputs <= w.width.kernel) continue;
    const Tiling tiling(op, w, transforms);
    if (tiling.cost() >= least) continue;
    least = tiling.cost() * 15 / 16;
    best = tiling;
  }
  if (!best || mil::is_disabled("winograd")) return std::nullopt;
  return Winograd(op, *best).step(2 * positions * weight.count());
}

}  // namespace coreml_ep::cpu
