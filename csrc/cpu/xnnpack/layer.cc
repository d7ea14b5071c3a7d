#include "cpu/xnnpack/layer.h"

#include "cpu/ops/channels_last.h"
#include "cpu/ops/lowp_product.h"
#include "mil/ops/convolution.h"
#include "mil/ops/linear.h"
#include "mil/weight_values.h"

namespace coreml_ep::xnnpack {
namespace {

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
void take_epilogue(const Op& op, Layer& layer) {
  const Value bias = op.inputs.size() > cpu::kBias ? op[cpu::kBias] : Value();
  const bool extended = op.inputs.size() > cpu::kResidual;
  const auto bounds = cpu::bounds_of(cpu::EpilogueOf(op).activation());
  layer.leaves_epilogue =
      !bounds || (bias && !mil::is_finite(bias)) || (extended && (op[cpu::kScale] || op[cpu::kResidual]));
  if (layer.leaves_epilogue) return;
  if (bias) layer.bias = bias.constant();
  layer.low = bounds->low;
  layer.high = bounds->high;
}

std::optional<Layer> convolution(const Op& op) {
  const Value x = op[cpu::kInput], weight = op[cpu::kWeight];
  Layer layer{.kind = Kind::convolution,
              .dtype = DType::fp32,
              .groups = op.integer("groups"),
              .weight = weight.constant()};
  if (!mil::is_finite(weight) || !take_window(cpu::window_of(op), x, layer)) return std::nullopt;
  layer.stored = {1, layer.taps(), layer.groups};
  if (op.is(cpu::conv_last)) {
    layer.inputs = weight.dim(1);
    layer.outputs = weight.dim(0) / layer.groups;
    layer.stored = {weight.dim(0), layer.inputs, layer.taps()};
  }
  take_epilogue(op, layer);
  return layer;
}

std::optional<Layer> fully_connected(const Op& op) {
  const Value x = op[cpu::kInput], weight = op[cpu::kWeight];
  const bool linear = op.is(mil::linear), transposed = linear || op.flag("transpose_y");
  if (!mil::is_finite(weight) || weight.rank() != 2 || x.dtype() != DType::fp32 ||
      (!linear && op.flag("transpose_x"))) {
    return std::nullopt;
  }
  Layer layer{.kind = Kind::fully_connected,
              .dtype = DType::fp32,
              .width = rows_of(x),
              .inputs = x.dim(-1),
              .outputs = weight.count() / x.dim(-1),
              .weight = weight.constant(),
              .stored = transposed ? mil::AxisSplit{1, 1, weight.count()}
                                   : mil::AxisSplit{1, weight.dim(0), weight.dim(1)}};
  take_epilogue(op, layer);
  return layer;
}

// XNNPACK's pools skip no input, span several elements, and leave padding out of an average.
std::optional<Layer> pool(const Op& op) {
  const bool average = op.flag("average");
  Layer layer{
      .kind = average ? Kind::average_pool : Kind::max_pool, .dtype = DType::fp32, .groups = op[0].dim(-1)};
  const bool padded = std::ranges::any_of(op.param("pad").ints, [](int64_t amount) { return amount > 0; });
  if (!take_window(cpu::window_of(op), op[0], layer) || layer.taps() == 1 ||
      layer.height.stride > layer.height.kernel || layer.width.stride > layer.width.kernel ||
      (average && padded && !op.flag("exclude_padding_from_average"))) {
    return std::nullopt;
  }
  return layer;
}

// XNNPACK takes one 8-bit type throughout: int8 with a symmetric weight, or uint8 with one scale.
bool take_quantisation(const cpu::NarrowProduct& p, Layer& layer) {
  if (!p.scale || !p.scale.constant() || !is_fixed(p.x_zero) || !is_fixed(p.weight_zero)) return false;
  for (const double scale : p.scale.reals())
    layer.scales.push_back(static_cast<float>(scale / p.output.scale));
  const mil::Ints zeros = p.weight_zero ? p.weight_zero.ints() : mil::Ints{0};
  layer.weight_zero = static_cast<int32_t>(zeros[0]);
  layer.input_zero = p.x_zero ? static_cast<int32_t>(p.x_zero.integer()) : 0;
  layer.output_zero = p.output.zero_point;

  const bool is_signed = layer.dtype == DType::int8;
  const auto bounds = cpu::bounds_of(p.activation).value();
  const auto lowest = static_cast<float>((is_signed ? -128 : 0) - layer.output_zero);
  layer.low = std::nearbyint(std::clamp(bounds.low / p.output.scale, lowest, lowest + 255));
  layer.high = std::nearbyint(std::clamp(bounds.high / p.output.scale, lowest, lowest + 255));
  return layer.low < layer.high && zeros == mil::Ints(zeros.size(), is_signed ? 0 : zeros[0]) &&
         (is_signed || layer.scales.size() == 1) &&
         std::ranges::all_of(layer.scales, [](float scale) { return scale >= 0x1p-32F && scale < 1; });
}

// A product is a convolution of size 1 here, because older releases have scales by channel only for those.
std::optional<Layer> quantised(const Op& op) {
  const cpu::NarrowProduct p = cpu::NarrowProduct::of(op);
  Layer layer{
      .kind = Kind::convolution, .dtype = p.x.dtype(), .width = rows_of(p.x), .weight = p.weight.constant()};
  if (mil::is_float(layer.dtype) || p.weight.dtype() != layer.dtype || op.output().dtype() != layer.dtype ||
      !layer.weight || p.bias || !is_fixed(p.sum_bias) || !take_quantisation(p, layer)) {
    return std::nullopt;
  }
  if (p.kernel.empty() && p.groups > 1) return std::nullopt;
  if (!p.kernel.empty()) {
    const mil::Shape in = p.x.shape().first(p.x.rank() - 1).from(1);
    const mil::Shape out = mil::window_output(in, p.kernel, p.strides, p.pad, p.dilations);
    if (!take_window({op, in, out, p.kernel}, p.x, layer)) return std::nullopt;
  }
  layer.groups = !p.kernel.empty() && p.weight.rank() == 2 ? p.x.dim(-1) : p.groups;
  layer.inputs = p.x.dim(-1) / layer.groups;
  layer.outputs = p.columns() / layer.groups;
  layer.stored = {p.weight.rank() == 2 ? 1 : layer.groups, p.weight.dim(-2), p.weight.dim(-1)};
  if (p.sum_bias) layer.bias = p.sum_bias.constant();
  return layer;
}

// Narrows an axis to some of its outputs, and returns the first input that they read.
int64_t narrow(WindowAxis& axis, int64_t begin, int64_t end) {
  const int64_t start = axis.source(begin, 0), first = std::max<int64_t>(start, 0);
  axis.in = std::min(axis.source(end - 1, 0) + axis.extent(), axis.in) - first;
  axis.out = end - begin;
  axis.pad = first - start;
  return first;
}

}  // namespace

std::optional<Layer> layer_of(const Op& op) {
  if (op.inputs.empty() || !op[0] || op[0].count() == 0) return std::nullopt;
  if (op.is(cpu::conv_last) || op.is(cpu::depthwise_last)) return convolution(op);
  if (op.is(mil::matmul) || op.is(mil::linear) || op.is(cpu::fused_matmul)) return fully_connected(op);
  if (op.is(cpu::pool_last)) return pool(op);
  return op.is(cpu::narrow_product) ? quantised(op) : std::nullopt;
}

// Each piece packs the weights that it uses, so threads share the channels where the weights outweigh the
// input.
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
          tall ? narrow(piece.height, begin, end) * l.width.in : narrow(piece.width, begin, end);
      piece.first_output = tall ? begin * l.width.out : begin;
    }
  }
  return pieces;
}

}  // namespace coreml_ep::xnnpack
