#include "cpu/xnnpack/piece_runtime.h"

#include <xnnpack.h>

#include <cstring>

namespace coreml_ep::xnnpack {
namespace {

using mil::DType;
using Kind = Layer::Kind;

static_assert(XNN_EXTRA_BYTES <= kOverread);
constexpr uint32_t kInput = 0, kOutput = 1, kNoFlags = 0;

void check(xnn_status status, std::string_view action) {
  if (status == xnn_status_success) return;
  mil::fail("XNNPACK could not ", action, " (status ", static_cast<int>(status), "). Use Backend=CPU.");
}

uint32_t pad_after(const cpu::WindowAxis& axis) {
  return std::max<int64_t>(axis.source(axis.out - 1, 0) + axis.extent() - axis.in, 0);
}

// Inputs and outputs have the scale 1, so a weight's scale is the whole factor of its sums.
class Subgraph {
 public:
  Subgraph(const Layer& layer, const Piece& piece) : l_(layer), p_(piece) {
    static const xnn_status started = xnn_initialize(nullptr);
    check(started, "start");
    xnn_subgraph_t created = nullptr;
    check(xnn_create_subgraph(/*external_value_ids=*/2, kNoFlags, &created), "create a subgraph");
    graph_.reset(created);
    edge(kInput, p_.height.in, p_.width.in, l_.input_channels(), l_.input_zero);
    edge(kOutput, p_.height.out, p_.width.out, p_.channels, l_.output_zero);
  }

  void add_pool() {
    const cpu::WindowAxis &h = p_.height, &w = p_.width;
    check(l_.kind == Kind::max_pool
              ? xnn_define_max_pooling_2d(graph_.get(), h.pad, pad_after(w), pad_after(h), w.pad, h.kernel,
                                          w.kernel, h.stride, w.stride, h.dilation, w.dilation, l_.low,
                                          l_.high, kInput, kOutput, kNoFlags)
              : xnn_define_average_pooling_2d(graph_.get(), h.pad, pad_after(w), pad_after(h), w.pad,
                                              h.kernel, w.kernel, h.stride, w.stride, l_.low, l_.high, kInput,
                                              kOutput, kNoFlags),
          "define a pool");
  }

  void add_product(const void* filters, const void* bias, std::span<const float> scales) {
    const cpu::WindowAxis &h = p_.height, &w = p_.width;
    const bool connected = l_.kind == Kind::fully_connected;
    const mil::Shape shape = connected ? mil::Shape{p_.channels, l_.inputs}
                                       : mil::Shape{p_.channels, h.kernel, w.kernel, l_.inputs};
    const uint32_t weight =
        tensor(scales.size() > 1 ? xnn_datatype_qcint8 : bytes(), shape, filters, scales, l_.weight_zero);
    const uint32_t offset = tensor(scales.size() > 1 ? xnn_datatype_qcint32 : xnn_datatype_qint32,
                                   {p_.channels}, bias, scales, /*zero=*/0);
    check(connected ? xnn_define_fully_connected(graph_.get(), l_.low, l_.high, kInput, weight, offset,
                                                 kOutput, kNoFlags)
                    : xnn_define_convolution_2d(graph_.get(), h.pad, pad_after(w), pad_after(h), w.pad,
                                                h.kernel, w.kernel, h.stride, w.stride, h.dilation,
                                                w.dilation, l_.groups, l_.inputs, p_.channels / l_.groups,
                                                l_.low, l_.high, kInput, weight, offset, kOutput, kNoFlags),
          "define a layer");
  }

  std::shared_ptr<xnn_runtime> compile() {
    xnn_runtime_t runtime = nullptr;
    check(xnn_create_runtime_v2(graph_.get(), /*threadpool=*/nullptr, kNoFlags, &runtime),
          "create a runtime");
    return {runtime, xnn_delete_runtime};
  }

 private:
  xnn_datatype bytes() const { return l_.dtype == DType::int8 ? xnn_datatype_qint8 : xnn_datatype_quint8; }

  void edge(uint32_t id, int64_t height, int64_t width, int64_t channels, int32_t zero) {
    static constexpr float kOne[] = {1};
    const mil::Shape shape = l_.kind == Kind::fully_connected
                                 ? mil::Shape{width, channels}
                                 : mil::Shape{p_.images, height, width, channels};
    tensor(bytes(), shape, nullptr, kOne, zero, id);
  }

  // The type, the scales and the zero point count only if the layer is quantised.
  uint32_t tensor(xnn_datatype type, const mil::Shape& shape, const void* data, std::span<const float> scales,
                  int32_t zero, uint32_t id = XNN_INVALID_VALUE_ID) {
    const std::vector<size_t> dims(shape.begin(), shape.end());
    const uint32_t flags = id == kInput    ? XNN_VALUE_FLAG_EXTERNAL_INPUT
                           : id == kOutput ? XNN_VALUE_FLAG_EXTERNAL_OUTPUT
                                           : 0;
    check(l_.dtype == DType::fp32 ? xnn_define_tensor_value(graph_.get(), xnn_datatype_fp32, dims.size(),
                                                            dims.data(), data, id, flags, &id)
          : scales.size() == 1
              ? xnn_define_quantized_tensor_value(graph_.get(), type, zero, scales[0], dims.size(),
                                                  dims.data(), data, id, flags, &id)
              : xnn_define_channelwise_quantized_tensor_value(graph_.get(), type, scales.data(), dims.size(),
                                                              0, dims.data(), data, id, flags, &id),
          "define a tensor");
    return id;
  }

  const Layer& l_;
  const Piece& p_;
  std::unique_ptr<xnn_subgraph, decltype(&xnn_delete_subgraph)> graph_{nullptr, xnn_delete_subgraph};
};

}  // namespace

PieceRuntime::PieceRuntime(const Layer& layer, const Piece& piece, mil::Bytes filters)
    : filters_(std::move(filters)), scales_(layer.scales) {
  Subgraph graph(layer, piece);
  if (filters_) {
    constexpr size_t kBiasSize = 4;
    bias_ = mil::allocate(piece.channels * kBiasSize);
    std::memset(bias_.get(), 0, piece.channels * kBiasSize);
    if (layer.bias)
      std::memcpy(bias_.get(), layer.bias->bytes().get() + piece.first_channel * kBiasSize,
                  piece.channels * kBiasSize);
    const size_t filter_bytes = layer.taps() * layer.inputs * mil::size_of(layer.dtype);
    std::span<const float> scales = scales_;
    if (scales.size() > 1) scales = scales.subspan(piece.first_channel, piece.channels);
    graph.add_product(filters_.get() + piece.first_channel * filter_bytes, bias_.get(), scales);
  } else {
    graph.add_pool();
  }
  runtime_ = graph.compile();
}

void PieceRuntime::run(const void* input, void* output) {
  const xnn_external_value edges[] = {{kInput, const_cast<void*>(input)}, {kOutput, output}};
  check(xnn_setup_runtime(runtime_.get(), std::size(edges), edges), "bind a layer");
  check(xnn_invoke_runtime(runtime_.get()), "run a layer");
}

}  // namespace coreml_ep::xnnpack
