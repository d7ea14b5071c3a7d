#include "cpu/steps/conv/winograd_tiling.h"

#include "cpu/kernels/gemm.h"
#include "cpu/machine/isa.h"
#include "cpu/steps/matmul/float_weight.h"
#include "mil/weight_values.h"

namespace coreml_ep::cpu {
namespace {

// In multiply-adds, for each float of a plane: transforming a weight, fetching a kept one, and transforming
// an input or an output.
constexpr int64_t kWeighCost = 16, kFetchCost = 4, kMoveCost = 10;
constexpr int64_t kLeastChannels = 16;
// With few tiles, transforming a square's weight takes much of the time, so the transformed weight is kept.
// Only the longest tile whose weight has at most kMostKept floats may do so: all shapes then share one copy.
constexpr int64_t kFewTiles = 100, kMostKept = 1536 << 10;

std::span<const TileTransforms> transforms_for(const Window& w) {
  if (!w.depth.is_identity() || w.height.stride > 1 || w.width.stride > 1 || w.width.kernel == 1) return {};
  const WinogradKernels& all = kernels<WinogradKernels>();
  if (w.height.is_identity()) return all.lines;
  if (w.height.kernel == w.width.kernel && w.width.kernel % 2 == 1) return all.squares;
  return {};
}

// The pairs of a position and a tap that a direct product multiplies. It skips padding, but for up to
// `slack` positions that share a tile with others.
int64_t multiplied(const WindowAxis& axis, int64_t slack) {
  int64_t pairs = 0;
  for (int64_t tap = 0; tap < axis.kernel; ++tap) {
    const int64_t inside = axis.positions_inside(tap).size();
    if (inside > 0) pairs += std::min(inside + slack, axis.out);
  }
  return pairs;
}

}  // namespace

std::optional<Tiling> best_tiling(const Product& p) {
  const Value weight = p.weight;
  const int64_t inputs = weight.dim(1), outputs = weight.dim(0);
  if (!weight.constant() || p.params.groups > 1 || inputs < kLeastChannels) return std::nullopt;
  if (weight.count() == inputs * outputs || p.params.sums_directly) return std::nullopt;
  const Window& w = p.params.window;
  const bool square = w.height.kernel > 1;
  const int64_t images = p.x.dim(0), fold = fold_for(inputs, outputs),
                product = packed_size(inputs, outputs, fold);

  const int64_t pairs = multiplied(w.height, 0) * multiplied(w.width, kernels<GemmKernels>().tile_rows / 2);
  int64_t least = images * w.depth.out * pairs * product * 7 / 8;
  std::optional<Tiling> best;
  bool may_keep = square;
  for (const TileTransforms& transforms : transforms_for(w)) {
    if (w.width.kernel > transforms.most_taps) continue;
    const int64_t length = transforms.inputs - w.width.kernel + 1;
    const TileAxis down{w.height, square ? length : 1}, across{w.width, length};
    const int64_t tiles = images * w.depth.in * down.count() * across.count();
    const int64_t planes = int64_t{products_for(transforms.inputs)} * (square ? transforms.inputs : 1);
    const bool keeps = may_keep && planes * product <= kMostKept && tiles < kFewTiles;
    may_keep &= planes * product > kMostKept;
    const int64_t cost = planes * (tiles * (product + kMoveCost * (inputs + outputs)) +
                                   (keeps ? kFetchCost : kWeighCost) * product);
    if (cost >= least) continue;
    least = cost;
    best = {&transforms, down, across, tiles, planes, w.taps(), inputs, outputs, fold, keeps};
  }
  // A model may rely on the exact sums of filters such as all ones, so only learnt filters qualify.
  return best && !mil::is_disabled("winograd") && mil::filter_values(weight).learnt ? best : std::nullopt;
}

}  // namespace coreml_ep::cpu
