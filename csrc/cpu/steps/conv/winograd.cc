// The engine for Winograd convolution, for 3×3, 5×5 and kernels along the last axis alone. A tile of the
// input is transformed into one value for each plane and channel. Each plane is a GEMM with one row for each
// tile, and the results are transformed back. The weight is packed as for indirect convolution and
// transformed on every run. Of the tiles and the weight, the smaller is transformed whole and the other in
// pieces that fit the cache.
#include "cpu/steps/conv/winograd_tiling.h"
#include "cpu/steps/matmul/engine.h"

namespace coreml_ep::cpu {
namespace {

using mil::ceil_div;
using mil::round_up;

constexpr int64_t kLine = 16;               // floats in a cache line
constexpr int64_t kPieceFloats = 64 << 10;  // a quarter of a second-level cache
constexpr int64_t kLeastBlock = 36;         // tiles that hide the fetching of a weight
constexpr int64_t kMostTaps = 25;           // of a 5×5 kernel; a line has fewer

class Winograd final : public Engine {
 public:
  Winograd(const Product& p, const Tiling& tiling)
      : Engine(p),
        t_(tiling),
        in_stride_(round_up(t_.inputs, kLine)),
        out_stride_(round_up(t_.outputs, kLine)),
        weight_step_(plane_step(packed_size(t_.inputs, t_.outputs, t_.fold))),
        few_tiles_(t_.outputs > panel_width() &&
                   t_.tiles * (in_stride_ + out_stride_) * 4 < weight_step_ * 3) {
    pack_if_constant(
        p,
        FloatLayout{.k = p.depth(), .n = t_.outputs, .transposed = true, .taps = t_.taps, .fold = t_.fold});
    if (!t_.keeps_weight) return;
    const mil::Key key("winograd", t_.planes, t_.taps, t_.inputs, t_.outputs, t_.fold);
    kept_ = p.weight.constant()->derived<float>(key, [&] {
      auto weights = std::reinterpret_pointer_cast<float>(
          mil::allocate(t_.planes * weight_step_ * sizeof(float), mil::Placement::side_by_side));
      transform_weight(weights.get(), Threads());
      return weights;
    });
  }

  size_t scratch_bytes() const override {
    int64_t plane = kept_ ? 0 : weight_step_;
    if (few_tiles_) plane = whole_step() + (kept_ ? plane_step(t_.tiles * out_stride_) : 0);
    return t_.planes * plane * sizeof(float);
  }

  void run(const Call& call) const override {
    if (!few_tiles_) return run_in_blocks(call);
    kept_ ? run_by_planes(call) : run_by_panels(call);
  }

 private:
  // An odd number of lines, so that the planes fall into different cache sets.
  static int64_t plane_step(int64_t floats) { return round_up(floats, kLine) | kLine; }

  // The whole panel that starts at `column`.
  Filters filters(int64_t column) const {
    const int64_t floats = packed_size(t_.inputs, std::min(panel_width(), t_.outputs - column), t_.fold);
    return {packed_weight() + column * t_.taps * t_.inputs, t_.across.axis.kernel, floats, floats};
  }

  void transform_weight(float* weights, const Threads& threads) const {
    constexpr int64_t kLength = 1024;  // floats of each tap
    const int64_t pieces = ceil_div(filters(0).count, kLength), panels = ceil_div(t_.outputs, panel_width());
    threads.for_ranges(panels * pieces, 4 * t_.planes * kLength, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const int64_t column = i / pieces * panel_width(), first = i % pieces * kLength;
        Filters piece = filters(column);
        if (first >= piece.count) continue;
        piece.data += first;
        piece.count = std::min(kLength, piece.count - first);
        t_.transforms->weigh(piece, weights + column * t_.inputs + first, weight_step_);
      }
    });
  }

  void run_in_blocks(const Call& call) const {
    auto* scratch = reinterpret_cast<float*>(call.scratch);
    if (!kept_) transform_weight(scratch, call.threads);
    const float* weights = kept_ ? kept_.get() : scratch;
    const int64_t block =
        std::max(kPieceFloats / (t_.planes * std::max(in_stride_, out_stride_)), kLeastBlock);
    const int64_t blocks = std::min(round_up(ceil_div(t_.tiles, block), call.threads.count()), t_.tiles);
    call.threads.for_each(blocks, [&](int64_t i) { run_block(call, weights, cut(t_.tiles, i, blocks)); });
  }

  Gemm product(int64_t rows, const float* in, const float* weights, float* out) const {
    return {.m = rows,
            .n = t_.outputs,
            .k = t_.inputs,
            .a = in,
            .a_stride = in_stride_,
            .b = weights,
            .c = out,
            .c_stride = out_stride_,
            .fold = t_.fold,
            .streamed = true};
  }

  // Each plane's product takes the place of the plane before it.
  void run_block(const Call& call, const float* weights, Range tiles) const {
    const int64_t step = plane_step(tiles.size() * std::max(in_stride_, out_stride_));
    auto* planes = reinterpret_cast<float*>(thread_scratch((t_.planes + 1) * step * sizeof(float)));
    forward(call, tiles, planes + step, step);
    for (int64_t p = 0; p < t_.planes; ++p) {
      multiply(product(tiles.size(), planes + (p + 1) * step, weights + p * weight_step_, planes + p * step));
    }
    backward(call, tiles, {0, t_.outputs}, planes, step);
  }

  const float* forward_all(const Call& call) const {
    auto* planes = reinterpret_cast<float*>(call.scratch);
    call.threads.for_ranges(t_.tiles, 4 * t_.planes * t_.inputs, [&](int64_t begin, int64_t end) {
      forward(call, {begin, end}, planes + begin * in_stride_, whole_step());
    });
    return planes;
  }

  // Threads share the planes, so that each kept weight is fetched by one of them.
  void run_by_planes(const Call& call) const {
    const float* planes = forward_all(call);
    const int64_t step = plane_step(t_.tiles * out_stride_);
    float* sums = reinterpret_cast<float*>(call.scratch) + t_.planes * whole_step();
    call.threads.for_each(t_.planes, [&](int64_t p) {
      multiply(product(t_.tiles, planes + p * whole_step(), kept_.get() + p * weight_step_, sums + p * step));
    });
    call.threads.for_ranges(t_.tiles, 4 * t_.planes * t_.outputs, [&](int64_t begin, int64_t end) {
      backward(call, {begin, end}, {0, t_.outputs}, sums + begin * out_stride_, step);
    });
  }

  // Each task takes one panel of output channels from the packed weight to the result.
  void run_by_panels(const Call& call) const {
    const float* planes = forward_all(call);
    const int64_t panels = ceil_div(t_.outputs, panel_width());
    const int64_t fitting = ceil_div(t_.planes * t_.tiles * panel_width(), 2 * kPieceFloats);
    const int64_t groups = std::min(std::max(fitting, ceil_div(call.threads.count(), panels)), t_.tiles);
    call.threads.for_each(groups * panels, [&](int64_t i) {
      const Range tiles = cut(t_.tiles, i % groups, groups);
      const int64_t column = i / groups * panel_width(),
                    columns = std::min(panel_width(), t_.outputs - column);
      const int64_t width = round_up(columns, kLine), step = plane_step(tiles.size() * width);
      auto* sums = reinterpret_cast<float*>(thread_scratch(t_.planes * step * sizeof(float), /*slot=*/1));
      const Gemm first{.m = tiles.size(),
                       .n = columns,
                       .k = t_.inputs,
                       .a = planes + tiles.begin * in_stride_,
                       .a_stride = in_stride_,
                       .c = sums,
                       .c_stride = width};
      multiply_in_slices(first, step, column);
      backward(call, tiles, {column, column + columns}, sums, step);
    });
  }

  int64_t whole_step() const { return plane_step(t_.tiles * in_stride_); }

  // Rows of a plane, which another thread may have written.
  void fetch(const float* rows, int64_t count, int64_t length) const {
    for (int64_t row = 0; row < count; ++row) {
      for (int64_t i = 0; i < length; i += kLine) __builtin_prefetch(rows + row * in_stride_ + i, 0, 2);
    }
  }

  // Transforms the panel for a slice of input channels at a time, and fetches the next during the products.
  // `whole` is the first plane's product.
  void multiply_in_slices(const Gemm& whole, int64_t sums_step, int64_t column) const {
    const Filters panel = filters(column);
    const int64_t width = panel.count / t_.inputs;
    const int64_t slices = ceil_div(t_.planes * panel.count, 2 * kPieceFloats);
    const int64_t depth = round_up(ceil_div(t_.inputs, slices), kLine), step = plane_step(depth * width);
    const int64_t parts = t_.planes / t_.taps, part = depth * width / parts;
    auto* weights = reinterpret_cast<float*>(thread_scratch(t_.planes * step * sizeof(float)));
    Gemm gemm = whole;
    for (int64_t first = 0; first < t_.inputs; first += depth) {
      gemm.k = std::min(depth, t_.inputs - first);
      t_.transforms->weigh({panel.data + first * width, panel.taps, panel.tap_step, gemm.k * width}, weights,
                           step);
      const float* next =
          panel.data + (first + depth < t_.inputs ? (first + depth) * width : t_.taps * panel.count);
      for (int64_t p = 0; p < t_.planes; ++p) {
        gemm.a = whole.a + p * whole_step() + first;
        gemm.b = weights + p * step;
        gemm.c = whole.c + p * sums_step;
        gemm.epilogue = {.residual = first > 0 ? gemm.c : nullptr, .residual_stride = gemm.c_stride};
        gemm.streamed = p < parts * t_.taps;
        gemm.next_input = {next + p / parts * panel.tap_step + p % parts * part, static_cast<size_t>(part)};
        fetch(gemm.a + whole_step(), gemm.m, gemm.k);
        multiply(gemm);
      }
    }
  }

  // Calls visit(image, row, column) with the first output of each tile.
  template <class Visit>
  void for_tiles(Range tiles, const Visit& visit) const {
    const int64_t across = t_.across.count(), down = t_.down.count();
    int64_t image = tiles.begin / across / down;
    TileAxis::Cursor row = t_.down.at(tiles.begin / across % down),
                     column = t_.across.at(tiles.begin % across);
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

  static void place(Tile& tile, int64_t origin, Range rows, Range columns) {
    tile.origin = origin;
    tile.top = rows.begin;
    tile.bottom = rows.end;
    tile.left = columns.begin;
    tile.right = columns.end;
  }

  void forward(const Call& call, Range tiles, float* planes, int64_t step) const {
    const WindowAxis &h = t_.down.axis, &w = t_.across.axis;
    Tile tile = tile_in(w.in, t_.inputs, step);
    for_tiles(tiles, [&](int64_t image, int64_t row, int64_t column) {
      place(tile, ((image * h.in + row - h.pad) * w.in + column - w.pad) * t_.inputs,
            t_.down.inputs_inside(row), t_.across.inputs_inside(column));
      t_.transforms->forward(tile, call.in(kInput), planes);
      planes += in_stride_;
    });
  }

  // The tile whose outputs are being written, for those that must be summed directly.
  struct Current {
    const Winograd& self;
    const float* x;
    int64_t first_channel;
    int64_t image, row, column;  // of its first output
  };

  // One output position for the panel that holds `channel`.
  const float* sum_directly(const float* x, int64_t image, int64_t row, int64_t column,
                            int64_t channel) const {
    const WindowAxis &h = t_.down.axis, &w = t_.across.axis;
    const int64_t first = channel / panel_width() * panel_width(), k = t_.taps * t_.inputs;
    // The planes occupy the slots 0 and 1.
    auto* sums =
        reinterpret_cast<float*>(thread_scratch((panel_width() + t_.inputs) * sizeof(float), /*slot=*/2));
    float* zeros = sums + panel_width();
    std::fill_n(zeros, t_.inputs, 0.0F);
    std::array<const float*, kMostTaps> runs;
    runs.fill(zeros);
    const Range rows = h.taps_inside(row), columns = w.taps_inside(column);
    for (int64_t i = rows.begin; i < rows.end; ++i) {
      const float* line = x + (image * h.in + h.source(row, i)) * w.in * t_.inputs;
      for (int64_t j = columns.begin; j < columns.end; ++j)
        runs[i * w.kernel + j] = line + w.source(column, j) * t_.inputs;
    }
    multiply({.m = 1,
              .n = std::min(panel_width(), t_.outputs - first),
              .k = k,
              .b = packed_weight() + first * k,
              .c = sums,
              .runs = runs.data(),
              .taps = t_.taps,
              .fold = t_.fold});
    return sums + (channel - first);
  }

  static const float* sum_in_tile(const void* context, int64_t row, int64_t column, int64_t channel) {
    const auto& tile = *static_cast<const Current*>(context);
    const Tiling& t = tile.self.t_;
    return tile.self.sum_directly(tile.x, tile.image, tile.row + row * t.down.axis.dilation,
                                  tile.column + column * t.across.axis.dilation,
                                  tile.first_channel + channel);
  }

  void backward(const Call& call, Range tiles, Range channels, const float* planes, int64_t step) const {
    const WindowAxis &h = t_.down.axis, &w = t_.across.axis;
    const Epilogue epilogue = epilogue_(call).at(0, channels.begin);
    const Finish finish = epilogue.in_registers();
    float* out = call.out() + channels.begin;
    Tile tile = tile_in(w.out, t_.outputs, step);
    tile.channels = channels.size();
    for_tiles(tiles, [&](int64_t image, int64_t row, int64_t column) {
      place(tile, ((image * h.out + row) * w.out + column) * t_.outputs, t_.down.outputs_inside(row),
            t_.across.outputs_inside(column));
      const Current current{*this, call.in(kInput), channels.begin, image, row, column};
      t_.transforms->backward(tile, t_.across.outputs, planes, {sum_in_tile, &current}, finish, out);
      for (int64_t i = 0; i < tile.bottom; ++i) {
        epilogue.afterwards(out + tile.origin + i * tile.row_step, tile.column_step, tile.right,
                            tile.channels);
      }
      planes += round_up(tile.channels, kLine);
    });
  }

  Tiling t_;
  std::shared_ptr<const float> kept_;  // the transformed weight, if the tiling keeps it
  int64_t in_stride_, out_stride_;     // of a tile within a plane
  int64_t weight_step_;                // between the planes of the transformed weight
  bool few_tiles_;
};

}  // namespace

std::unique_ptr<Engine> offer_winograd(const Product& product) {
  const std::optional<Tiling> tiling = product.is(conv_last) ? best_tiling(product) : std::nullopt;
  return tiling ? std::make_unique<Winograd>(product, *tiling) : nullptr;
}

}  // namespace coreml_ep::cpu
