#include "cpu/xnnpack/layer.h"

#include "cpu/ops/channels_last.h"
#include "mil/weight_values.h"

namespace coreml_ep::xnnpack {
namespace {

using cpu::Product;
using cpu::WindowAxis;
using mil::DType;
using mil::Op;
using mil::Value;
using Kind = Layer::Kind;

constexpr int64_t kChannelUnit = 32;        // a multiple of the width of XNNPACK's tiles
constexpr int64_t kMinPieceWork = 1 << 16;  // multiply-adds

bool is_fixed(Value v) { return !v || v.constant(); }

WindowAxis rows_of(Value x) { return {.in = x.count() / x.dim(-1), .out = x.count() / x.dim(-1)}; }

// Every window must touch the input, so that every piece has some.
bool take_window(const cpu::Window& window, Value x, Layer& layer) {
  layer.images = x.dim(0);
  layer.height = window.height;
  layer.width = window.width;
  const auto touches = [](const WindowAxis& a) {
    return a.pad < a.extent() && a.source(a.out - 1, 0) < a.in;
  };
  return x.rank() <= 4 && touches(window.height) && touches(window.width);
}

// XNNPACK adds a constant bias and clamps. Its clamp loses NaN, so a bias or a weight must be finite.
void take_epilogue(const Product& p, Layer& layer) {
  const auto bounds = cpu::bounds_of(p.params.activation);
  layer.leaves_epilogue = !bounds || (p.bias && !mil::is_finite(p.bias)) || p.scale || p.residual;
  if (layer.leaves_epilogue) return;
  if (p.bias) layer.bias = p.bias.constant();
  layer.low = bounds->low;
  layer.high = bounds->high;
}

std::optional<Layer> convolution(const Product& p) {
  Layer layer{.kind = Kind::convolution,
              .dtype = DType::fp32,
              .groups = p.params.groups,
              .weight = p.weight.constant()};
  if (!mil::is_finite(p.weight) || !take_window(p.params.window, p.x, layer)) return std::nullopt;
  layer.stored = {1, layer.taps(), layer.groups};
  if (p.is(cpu::conv_last)) {
    layer.inputs = p.weight.dim(1);
    layer.outputs = p.columns() / layer.groups;
    layer.stored = {p.columns(), layer.inputs, layer.taps()};
  }
  take_epilogue(p, layer);
  return layer;
}

std::optional<Layer> fully_connected(const Product& p) {
  if (!mil::is_finite(p.weight) || p.weight.rank() != 2 || p.params.transpose_x) return std::nullopt;
  Layer layer{.kind = Kind::fully_connected,
              .dtype = DType::fp32,
              .width = rows_of(p.x),
              .inputs = p.depth(),
              .outputs = p.columns(),
              .weight = p.weight.constant(),
              .stored = p.params.transpose_weight ? mil::AxisSplit{1, 1, p.weight.count()}
                                                  : mil::AxisSplit{1, p.depth(), p.columns()}};
  take_epilogue(p, layer);
  return layer;
}

// XNNPACK's pools skip no input, span several elements, and leave padding out of an average.
std::optional<Layer> pool(const Op& op) {
  const auto [window, average, exclude_padding] = op.record<cpu::Pooling>();
  Layer layer{
      .kind = average ? Kind::average_pool : Kind::max_pool, .dtype = DType::fp32, .groups = op[0].dim(-1)};
  const auto is_padded = [](const WindowAxis& a) {
    return a.pad > 0 || a.source(a.out - 1, a.kernel - 1) >= a.in;
  };
  if (!take_window(window, op[0], layer) || layer.taps() == 1 || layer.height.stride > layer.height.kernel ||
      layer.width.stride > layer.width.kernel ||
      (average && !exclude_padding && (is_padded(window.height) || is_padded(window.width)))) {
    return std::nullopt;
  }
  return layer;
}

// XNNPACK takes one 8-bit type throughout: int8 with a symmetric weight, or uint8 with one scale.
bool take_quantisation(const Product& p, Layer& layer) {
  if (!p.scale || !p.scale.constant() || !is_fixed(p.x_zero) || !is_fixed(p.weight_zero)) return false;
  for (const double scale : p.scale.reals())
    layer.scales.push_back(static_cast<float>(scale / p.params.output.scale));
  const mil::Ints zeros = p.weight_zero ? p.weight_zero.ints() : mil::Ints{0};
  layer.weight_zero = static_cast<int32_t>(zeros[0]);
  layer.input_zero = p.x_zero ? static_cast<int32_t>(p.x_zero.integer()) : 0;
  layer.output_zero = p.params.output.zero_point;

  const bool is_signed = layer.dtype == DType::int8;
  const cpu::Interval bounds = cpu::quantized_bounds(p.params);
  layer.low = std::nearbyint(bounds.low);
  layer.high = std::nearbyint(bounds.high);
  return layer.low < layer.high && zeros == mil::Ints(zeros.size(), is_signed ? 0 : zeros[0]) &&
         (is_signed || layer.scales.size() == 1) &&
         std::ranges::all_of(layer.scales, [](float scale) { return scale >= 0x1p-32F && scale < 1; });
}

// A product is a convolution of size 1 here, because older releases have scales by channel only for those.
std::optional<Layer> quantised(const Product& p) {
  Layer layer{
      .kind = Kind::convolution, .dtype = p.x.dtype(), .width = rows_of(p.x), .weight = p.weight.constant()};
  if (mil::is_float(layer.dtype) || p.weight.dtype() != layer.dtype ||
      p.op->output().dtype() != layer.dtype || !layer.weight || p.bias || p.residual ||
      !is_fixed(p.sum_bias) || !take_quantisation(p, layer)) {
    return std::nullopt;
  }
  layer.groups = p.params.groups;
  const bool has_window = p.params.window.rank > 0;
  if (has_window ? !take_window(p.params.window, p.x, layer) : layer.groups > 1) return std::nullopt;
  layer.inputs = p.x.dim(-1) / layer.groups;
  layer.outputs = p.columns() / layer.groups;
  layer.stored = {p.weight.rank() == 2 ? 1 : layer.groups, p.weight.dim(-2), p.weight.dim(-1)};
  if (p.sum_bias) layer.bias = p.sum_bias.constant();
  return layer;
}

// Restricts an axis to some of its outputs, and returns the first input that they read.
int64_t restrict_to(WindowAxis& axis, int64_t begin, int64_t end) {
  const int64_t start = axis.source(begin, 0), first = std::max<int64_t>(start, 0);
  axis.in = std::min(axis.source(end - 1, 0) + axis.extent(), axis.in) - first;
  axis.out = end - begin;
  axis.pad = first - start;
  return first;
}

}  // namespace

std::optional<Layer> layer_of(const Op& op) {
  if (op.inputs.empty() || !op[0] || op[0].count() == 0) return std::nullopt;
  if (op.is(cpu::pool_last)) return pool(op);
  const std::optional<Product> p = cpu::product_of(op);
  if (!p || p->is(cpu::fused_blockwise)) return std::nullopt;
  if (p->is(cpu::lowp_product)) return quantised(*p);
  return p->is(cpu::fused_matmul) ? fully_connected(*p) : convolution(*p);
}

// Each piece packs the weights that it uses, so threads share the channels if those outweigh the input.
std::vector<Piece> pieces_of(const Layer& l, int64_t count) {
  const int64_t units = mil::ceil_div(l.outputs, kChannelUnit);
  const bool by_channels = l.groups == 1 && units > 1 && l.taps() * l.outputs > l.pixels();
  const bool tall = l.height.in > 1 || l.height.out > 1;
  const int64_t size = by_channels ? units : l.images > 1 ? l.images : tall ? l.height.out : l.width.out;
  const int64_t work = l.pixels() * l.output_channels() * l.taps() * l.inputs;
  count = std::clamp<int64_t>(work / kMinPieceWork, 1, std::min(count, size));

  std::vector<Piece> pieces(count, {l.images, l.height, l.width, 0, l.output_channels(), 0, 0});
  for (int64_t i = 0; count > 1 && i < count; ++i) {
    const int64_t begin = size * i / count, end = size * (i + 1) / count;
    Piece& piece = pieces[i];
    if (by_channels) {
      piece.first_channel = begin * kChannelUnit;
      piece.channels = std::min(end * kChannelUnit, l.outputs) - piece.first_channel;
    } else if (l.images > 1) {
      piece.images = end - begin;
      piece.first_input = begin * l.height.in * l.width.in;
      piece.first_output = begin * l.height.out * l.width.out;
    } else {
      piece.first_input =
          tall ? restrict_to(piece.height, begin, end) * l.width.in : restrict_to(piece.width, begin, end);
      piece.first_output = tall ? begin * l.width.out : begin;
    }
  }
  return pieces;
}

}  // namespace coreml_ep::xnnpack
