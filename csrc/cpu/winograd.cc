// A tile's transform has one value for each plane and channel. Each plane is then a matrix product with
// one row for each tile. Many tiles go through all three stages in blocks that stay in a core's cache; if
// they are too few for that, the threads share each stage, so that every weight is fetched only once.
#include "cpu/winograd.h"

#include <limits>

#include "cpu/bilinear.h"
#include "cpu/channels_last.h"
#include "cpu/isa.h"
#include "cpu/kernels/gemm.h"
#include "cpu/kernels/winograd.h"
#include "cpu/narrow.h"

namespace coreml_ep::cpu {
namespace {

using mil::ceil_div;
using mil::round_up;

constexpr int64_t kLine = 16;                // floats in a cache line
constexpr int64_t kBlockFloats = 128 << 10;  // of transformed tiles: half a second-level cache
constexpr int64_t kLeastBlock = 36;          // tiles that hide the fetching of a weight
constexpr int64_t kFetchCost = 20;           // a weight from memory, in multiply-adds
constexpr int64_t kMoveCost = 6;             // a float into or out of a plane, likewise
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr Finish kPlain{1, nullptr, nullptr, nullptr, -kInfinity, kInfinity};

// out[rows, columns] = finish(matrix[rows, depth] · x[depth, columns]), reading x in whole vectors.
struct Mix {
  const float* matrix;
  int64_t matrix_stride, rows, depth;

  void operator()(const float* x, int64_t x_stride, int64_t columns, float* out, int64_t out_stride,
                  const Epilogue* epilogue = nullptr) const {
    const GemmKernels& kernel = kernels<GemmKernels>();
    PanelProduct p{.rows = rows,
                   .a = matrix,
                   .a_stride = matrix_stride,
                   .taps = 1,
                   .depth = depth,
                   .b_stride = x_stride,
                   .c_stride = out_stride,
                   .finish = kPlain,
                   .residual_stride = out_stride};
    for (int64_t column = 0; column < columns; column += kernel.panel) {
      p.columns = std::min(kernel.panel, columns - column);
      p.b = x + column;
      p.c = out + column;
      if (epilogue) p.finish = epilogue->at(0, column).in_registers();
      kernel.multiply(p);
    }
  }
};

// The tiles along one axis. With dilation d, each d neighbouring tiles interleave their positions.
struct TileAxis {
  WindowAxis axis;
  int64_t outputs = 1;

  int64_t count() const {
    const int64_t span = outputs * axis.dilation;
    return axis.out / span * axis.dilation + std::min(axis.out % span, axis.dilation);
  }
  int64_t first(int64_t tile) const {
    return tile / axis.dilation * outputs * axis.dilation + tile % axis.dilation;
  }
  // Of the tile that starts at output `first`.
  int64_t outputs_inside(int64_t first) const {
    return std::min(outputs, ceil_div(axis.out - first, axis.dilation));
  }
  Range inputs_inside(int64_t first) const {
    WindowAxis wide = axis;
    wide.kernel += outputs - 1;
    return wide.taps_inside(first);
  }
};

struct Tiling {
  const Bilinear* algorithm;
  bool square;
  int64_t images, inputs, outputs, fold;
  TileAxis down, across;

  Tiling(const Op& op, const Window& w, const Bilinear& algorithm)
      : algorithm(&algorithm),
        square(w.height.kernel > 1),
        images(op[kInput].dim(0) * w.depth.in),
        inputs(op[kInput].dim(-1)),
        outputs(op[kWeight].dim(0)),
        fold(fold_for(inputs, outputs)),
        down{w.height, square ? algorithm.outputs : 1},
        across{w.width, algorithm.outputs} {}

  int64_t tiles() const { return images * down.count() * across.count(); }
  int64_t planes() const { return algorithm->products * (square ? algorithm->products : 1); }
  // In multiply-adds.
  int64_t tile_cost() const {
    const int64_t transforms = square ? 0 : algorithm->inputs * inputs + algorithm->outputs * outputs;
    return planes() * (folded_size(inputs, outputs, fold) + transforms +
                       (square ? 2 : 1) * kMoveCost * (inputs + outputs));
  }
  int64_t cost() const {
    return tiles() * tile_cost() + kFetchCost * planes() * packed_size(inputs, outputs);
  }
};

// [planes, packed matrix]
PackedWeight transform_weight(const Tiling& t, const mil::ConstantRef& constant) {
  const Bilinear& a = *t.algorithm;
  const uint64_t key =
      mil::mix(mil::mix(mil::mix(mil::hash_bytes("winograd", 8), t.planes()), t.inputs), t.outputs);
  return constant->form<float>(key + t.square, [&] {
    const int64_t taps = t.square ? a.taps * a.taps : a.taps, size = packed_size(t.inputs, t.outputs);
    std::vector<float> matrix = a.filter;
    if (t.square) {
      matrix.resize(t.planes() * taps);
      for (int64_t p = 0, i = 0; p < t.planes(); ++p) {
        for (int64_t tap = 0; tap < taps; ++tap) {
          matrix[i++] = a.filter[p / a.products * a.taps + tap / a.taps] *
                        a.filter[p % a.products * a.taps + tap % a.taps];
        }
      }
    }
    const mil::Bytes raw = constant->bytes();
    auto weight = allocate_weight(t.planes() * size);
    const auto panel = allocate_weight(packed_size(taps * t.inputs, panel_width()));
    for (int64_t first = 0; first < t.outputs; first += panel_width()) {
      const int64_t columns = std::min(panel_width(), t.outputs - first),
                    floats = packed_size(t.inputs, columns);
      pack_filters(reinterpret_cast<const float*>(raw.get()) + first * taps * t.inputs, taps, taps * t.inputs,
                   columns, panel.get());
      Mix{matrix.data(), taps, t.planes(), taps}(panel.get(), floats, floats, weight.get() + first * t.inputs,
                                                 size);
    }
    for (int64_t p = 0; p < t.planes(); ++p)
      fold_packed(weight.get() + p * size, t.inputs, t.outputs, t.fold);
    return weight;
  });
}

class Winograd {
 public:
  Winograd(const Op& op, const Tiling& tiling)
      : t_(tiling),
        epilogue_(op),
        weight_(transform_weight(tiling, op[kWeight].constant())),
        tiles_(t_.tiles()),
        across_(t_.across.count()),
        down_(t_.down.count()),
        in_stride_(round_up(t_.inputs, kLine)),
        out_stride_(round_up(t_.outputs, kLine)),
        block_(std::max(kBlockFloats / (t_.planes() * std::max(in_stride_, out_stride_)), kLeastBlock)) {}

  Step step(int64_t flops) const {
    const int64_t floats = t_.planes() * (plane_step(tiles_, in_stride_) + plane_step(tiles_, out_stride_));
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
    auto* planes = reinterpret_cast<float*>(thread_scratch((t_.planes() + 1) * step * sizeof(float)));
    forward(call, tiles, planes + step, step);
    for (int64_t p = 0; p < t_.planes(); ++p)
      multiply(product(p, tiles.size(), planes + (p + 1) * step, planes + p * step));
    backward(call, tiles, planes, step);
  }

  void run_in_stages(const Call& call) const {
    const int64_t in_step = plane_step(tiles_, in_stride_), out_step = plane_step(tiles_, out_stride_);
    auto* in = reinterpret_cast<float*>(call.scratch);
    float* out = in + t_.planes() * in_step;
    call.threads.for_ranges(tiles_, 4 * t_.planes() * t_.inputs, [&](int64_t begin, int64_t end) {
      forward(call, {begin, end}, in + begin * in_stride_, in_step);
    });
    call.threads.for_each(
        t_.planes(), [&](int64_t p) { multiply(product(p, tiles_, in + p * in_step, out + p * out_step)); });
    call.threads.for_ranges(tiles_, 4 * t_.planes() * t_.outputs, [&](int64_t begin, int64_t end) {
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

  const SquareTransforms& transforms() const {
    return t_.algorithm->outputs == 2 ? kernels<WinogradKernels>().two : kernels<WinogradKernels>().four;
  }

  struct Corner {
    int64_t image, row, column;  // of a tile's first output
  };
  Corner corner(int64_t tile) const {
    const int64_t line = tile / across_;
    return {line / down_, t_.down.first(line % down_), t_.across.first(tile % across_)};
  }

  void forward(const Call& call, Range tiles, float* planes, int64_t step) const {
    const WindowAxis &h = t_.down.axis, &w = t_.across.axis;
    const Bilinear& a = *t_.algorithm;
    const int64_t channels = t_.inputs, column_step = w.dilation * channels;
    for (int64_t tile = tiles.begin; tile < tiles.end; ++tile, planes += in_stride_) {
      const Corner at = corner(tile);
      const Range rows = t_.down.inputs_inside(at.row), columns = t_.across.inputs_inside(at.column);
      const int64_t origin = ((at.image * h.in + at.row - h.pad) * w.in + at.column - w.pad) * channels;
      if (t_.square) {
        transforms().forward({origin, h.dilation * w.in * channels, column_step, rows.begin, rows.end,
                              columns.begin, columns.end, channels},
                             call.in(kInput), planes, step);
        continue;
      }
      const Mix mix{a.input.data() + columns.begin, a.inputs, a.products, columns.size()};
      const float* x = call.in(kInput) + origin + columns.begin * column_step;
      const int64_t whole = channels / kLine * kLine, last = channels - kLine;
      mix(x, column_step, whole, planes, step);
      // The last vector overlaps the one before it, since reading on could leave the tensor.
      if (whole < channels) mix(x + last, column_step, kLine, planes + last, step);
    }
  }

  void backward(const Call& call, Range tiles, const float* planes, int64_t step) const {
    const WindowAxis &h = t_.down.axis, &w = t_.across.axis;
    const Bilinear& a = *t_.algorithm;
    const int64_t channels = t_.outputs, column_step = w.dilation * channels,
                  row_step = h.dilation * w.out * channels;
    const Epilogue epilogue = epilogue_(call, channels);
    for (int64_t tile = tiles.begin; tile < tiles.end; ++tile, planes += out_stride_) {
      const Corner at = corner(tile);
      const int64_t rows = t_.down.outputs_inside(at.row), columns = t_.across.outputs_inside(at.column);
      const int64_t position = (at.image * h.out + at.row) * w.out + at.column;
      float* out = call.out() + position * channels;
      const Epilogue here = epilogue.at(position, 0);
      if (t_.square) {
        transforms().backward({0, row_step, column_step, 0, rows, 0, columns, channels}, planes, step,
                              here.in_registers(), out);
      } else {
        Mix{a.output.data(), a.products, columns, a.products}(planes, step, channels, out, column_step,
                                                              &here);
      }
      for (int64_t row = 0; row < rows; ++row)
        here.afterwards(out + row * row_step, column_step, columns, channels);
    }
  }

  Tiling t_;
  EpilogueOf epilogue_;
  PackedWeight weight_;
  int64_t tiles_, across_, down_;
  int64_t in_stride_, out_stride_;  // of a tile within a plane
  int64_t block_;                   // tiles
};

std::span<const Bilinear> algorithms_for(const Window& w) {
  if (!w.depth.is_identity() || w.height.stride > 1 || w.width.stride > 1) return {};
  if (w.height.kernel == 3 && w.width.kernel == 3) return bilinear_algorithms(3).first(2);
  if (!w.height.is_identity() || w.width.kernel < 2 || w.width.kernel > kMaxBilinearTaps) return {};
  return bilinear_algorithms(w.width.kernel);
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
  for (const Bilinear& algorithm : algorithms_for(w)) {
    const Tiling tiling(op, w, algorithm);
    if (tiling.cost() >= least) continue;
    least = tiling.cost() * 15 / 16;
    best = tiling;
  }
  if (!best || mil::is_disabled("winograd")) return std::nullopt;
  return Winograd(op, *best).step(2 * positions * weight.count());
}

}  // namespace coreml_ep::cpu
