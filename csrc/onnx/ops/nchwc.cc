// Each operator unblocks its input, does its ordinary counterpart's work on the real channels, and pads and
// blocks the result. So every value is what ONNX Runtime would hold, and between two nodes all that cancels.
#include "onnx/ops/nchwc.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "mil/blocked_channels.h"
#include "mil/ops/elementwise.h"
#include "mil/ops/tensor.h"
#include "onnx/claim.h"
#include "onnx/ops/fused_activation.h"
#include "onnx/ops/window.h"

namespace coreml_ep::onnx {
namespace {

using mil::PaddedChannels;

constexpr std::string_view kBlockSize = "__block_size";

// The choice of MLAS, ONNX Runtime's kernel library. ORT_COREML_MAX_ISA does not change it.
int64_t detect_block_size() {
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return mil::kNarrowBlock;
  // The compiler's test for AVX-512 assumes that macOS saves those registers. MLAS asks the system.
  constexpr unsigned kWideRegisters = 0xe0;
  unsigned saved = 0, eax = 0, ebx = 0, ecx = 0, edx = 0;
  __asm__("xgetbv" : "=a"(saved), "=d"(edx) : "c"(0));
  __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx);
  const bool has_avx512 = (ebx & bit_AVX512F) != 0 && (saved & kWideRegisters) == kWideRegisters;
  return has_avx512 ? mil::kWideBlock : mil::kNarrowBlock;
#else
  return mil::kWideBlock;  // a build for Arm that has no such kernels cannot load these nodes at all
#endif
}

int64_t block_size_of_host() {
  static const int64_t block = detect_block_size();
  return block;
}

int64_t block_size_of(Node& node) {
  const int64_t block = node.integer(kBlockSize, block_size_of_host());
  if (block != mil::kNarrowBlock && block != mil::kWideBlock) node.refuse("its block size is ", block);
  return block;
}

Emitter reorder_input(Node& node) {
  const int64_t block = block_size_of(node);
  const bool channels_last = node.flag("channels_last");
  return [=](Builder&, Inputs in) {
    if (in[0].rank() != 4) fail("its input must have rank 4, but is ", in[0].shape());
    const Value x = channels_last ? mil::move_axis(in[0], 3, 1) : in[0];
    return mil::block_channels(PaddedChannels{x}.padded_to(mil::round_up(x.dim(1), block)), block);
  };
}

Emitter reorder_output(Node& node) {
  const int64_t block = block_size_of(node), channels = node.integer("channels", 0);
  const bool channels_last = node.flag("channels_last");
  return [=](Builder&, Inputs in) {
    const Value x = mil::unblock_channels(in[0], block);
    if (channels < 1 || channels > x.dim(1) || channels <= x.dim(1) - block)
      fail(channels, " channels in blocks of ", block, " do not make the shape ", x.shape());
    const Value y = mil::without_padding(x).padded_to(channels);
    return channels_last ? mil::move_axis(y, 1, 3) : y;
  };
}

// A weight [O, I, H, W] lies as [O / block, I / block, H, W, block of I, block of O]. With less than a block
// of inputs, it lies as [O / block, I, H, W, block of O].
Value unblock_weight(Value weight, int64_t block) {
  const int64_t inputs = weight.dim(1), inner = inputs < block ? 1 : block;
  const Shape stored{weight.dim(0) / block, inputs / inner, weight.dim(2) * weight.dim(3), inner, block};
  return mil::reshape(mil::transpose(mil::reshape(weight, stored), {0, 4, 1, 3, 2}), weight.shape());
}

// The size of a weight's first or second axis, without the zeros that fill up its last block.
int64_t real_size(Value weight, int64_t axis, int64_t block) {
  const mil::AxisSplit parts = mil::split_at(weight.shape(), axis);
  if (!weight.constant() || parts.size < block) return parts.size;
  const mil::Key key("real size", parts.outer, parts.size, block);
  return *weight.constant()->derived<int64_t>(key, [&] {
    const mil::Bytes bytes = weight.constant()->bytes();
    const std::span numbers(reinterpret_cast<const float*>(bytes.get()), weight.count());
    const auto is_zero = [&](int64_t index) {
      for (int64_t outer = 0; outer < parts.outer; ++outer) {
        const auto run = numbers.subspan((outer * parts.size + index) * parts.inner, parts.inner);
        if (std::ranges::any_of(run, [](float number) { return number != 0; })) return false;
      }
      return true;
    };
    int64_t size = parts.size;
    while (size > parts.size - block + 1 && is_zero(size - 1)) --size;
    return std::make_shared<int64_t>(size);
  });
}

void check_convolution(Value x, Value weight, Value bias, int64_t groups, int64_t block) {
  if (x.rank() != 4 || weight.rank() != 4)
    fail("the input ", x.shape(), " and the weight ", weight.shape(), " must have rank 4");
  const int64_t outputs = weight.dim(0), inputs = weight.dim(1);
  if (groups < 1 || inputs < 1 || x.dim(1) % groups != 0 || x.dim(1) / groups != inputs)
    fail("the weight ", weight.shape(), " does not suit ", groups, " groups of the input ", x.shape());
  const bool is_depthwise = inputs == 1 && outputs == groups, is_first = groups == 1 && inputs < block;
  const bool has_whole_groups = inputs % block == 0 && outputs % (groups * block) == 0;
  if (outputs < 1 || outputs % block != 0 || !(is_depthwise || is_first || has_whole_groups)) {
    fail("the weight ", weight.shape(), " in ", groups, " groups does not fill blocks of ", block,
         " channels. The model may have been optimised on another processor");
  }
  if (bias && bias.shape() != Shape{outputs})
    fail("the bias ", bias.shape(), " does not suit ", outputs, " channels");
}

// In ordinary layouts. It skips the channels whose weights are padding.
Value convolve_real_channels(ConvAttributes attributes, Value x, Value weight, Value bias, int64_t block) {
  const int64_t outputs = weight.dim(0);
  const bool is_depthwise = weight.dim(1) == 1 && attributes.groups > 1;
  if (attributes.groups > 1 && !is_depthwise) return attributes.convolve(x, weight, bias);
  const int64_t filters = std::max(real_size(weight, 0, block), bias ? real_size(bias, 0, block) : 0);
  const PaddedChannels input = mil::without_padding(x);
  int64_t inputs = weight.dim(1);
  if (is_depthwise) {
    attributes.groups = filters;
    x = input.padded_to(filters);
  } else if (input.real != x && real_size(weight, 1, block) <= input.real.dim(1)) {
    x = input.real;
    inputs = x.dim(1);
  }
  weight = mil::slice(mil::slice(weight, 0, 0, filters), 1, 0, inputs);
  const Value y = attributes.convolve(x, weight, bias ? mil::slice(bias, 0, 0, filters) : bias);
  return PaddedChannels{y}.padded_to(outputs);
}

Emitter conv(Node& node) {
  const int64_t block = block_size_of(node);
  const ConvAttributes attributes(node);
  const FusedActivation activate = activation_of_convolution(node);
  return [=](Builder&, Inputs in) {
    check_convolution(in[0], in[1], in[2], attributes.groups, block);
    // A first layer reads its few channels unblocked.
    const Value x = in[0].dim(1) < block ? in[0] : mil::unblock_channels(in[0], block);
    const Value y = convolve_real_channels(attributes, x, unblock_weight(in[1], block), in[2], block);
    if (in[3] && in[3].shape() != y.shape())
      fail("the sum ", in[3].shape(), " must have the result's shape ", y.shape());
    return mil::block_channels(activate(in[3] ? y + mil::unblock_channels(in[3], block) : y), block);
  };
}

// For an operator that treats each channel on its own, and keeps one of zeros as it is.
Emitter by_channel(Node& node, Emitter ordinary) {
  // A dilated window may hold only padding, and then zeros do not give zeros.
  const bool keeps_zeros =
      std::ranges::all_of(node.ints("dilations"), [](int64_t each) { return each == 1; });
  return [keeps_zeros, block = block_size_of(node), ordinary = std::move(ordinary)](Builder& b, Inputs in) {
    const Value x = mil::unblock_channels(in[0], block);
    const PaddedChannels parts = mil::without_padding(x);
    const Value y = ordinary(b, {Values{keeps_zeros && parts.fill == 0 ? parts.real : x}})[0];
    return mil::block_channels(PaddedChannels{y}.padded_to(x.dim(1)), block);
  };
}

NodeBuilder blocked(std::string_view name) {
  return [=](Node& node) { return by_channel(node, builder_of(name)(node)); };
}

Emitter upsample(Node& node) {
  const Ints scales = node.ints("scales");
  GraphNode resize{.op_type = "Resize", .opset = 19, .inputs = node.source().inputs};
  resize.attributes = {
      {"mode", node.text("mode", "nearest")},
      {"coordinate_transformation_mode", node.text("coordinate_transformation_mode", "asymmetric")},
      {"nearest_mode", std::string("floor")},
      {"scales", std::vector<float>(scales.begin(), scales.end())}};
  Node view(node.graph(), resize);
  return by_channel(node, [=, ordinary = builder_of("Resize")(view)](Builder& b, Inputs in) {
    if (scales.size() != 4 || scales.first(2) != Ints{1, 1})
      fail("the scales ", scales, " are not those of an image");
    return ordinary(b, in);
  });
}

const Operators kOperators{
    {"com.microsoft.nchwc.AveragePool", blocked("AveragePool")},
    {"com.microsoft.nchwc.Conv", conv},
    {"com.microsoft.nchwc.GlobalAveragePool", blocked("GlobalAveragePool")},
    {"com.microsoft.nchwc.GlobalMaxPool", blocked("GlobalMaxPool")},
    {"com.microsoft.nchwc.MaxPool", blocked("MaxPool")},
    {"com.microsoft.nchwc.ReorderInput", reorder_input},
    {"com.microsoft.nchwc.ReorderOutput", reorder_output},
    {"com.microsoft.nchwc.Upsample", upsample},
};

}  // namespace

void record_block_size(GraphNode& node) {
  if (node.domain != "com.microsoft.nchwc") return;
  std::erase_if(node.attributes, [](const auto& attribute) { return attribute.first == kBlockSize; });
  node.attributes.emplace_back(kBlockSize, block_size_of_host());
}

}  // namespace coreml_ep::onnx
