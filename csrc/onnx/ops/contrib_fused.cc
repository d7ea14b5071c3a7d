// The activations, products and normalisations that ONNX Runtime's optimisers fuse. They are taken apart
// again, because each back end has fusions of its own.
#include "mil/ops/linear.h"
#include "mil/ops/reduction.h"
#include "mil/ops/tensor.h"
#include "mil/ops/wide.h"
#include "onnx/claim.h"
#include "onnx/ops/fused_activation.h"
#include "onnx/ops/quantization.h"
#include "onnx/ops/window.h"

namespace coreml_ep::onnx {
namespace {

Value plus(Value x, Value term) { return term ? x + term : x; }

NodeBuilder biased_gelu(std::string_view mode) {
  return [=](Node&) { return [=](Builder&, Inputs in) { return mil::gelu(plus(in[0], in[1]), mode); }; };
}

Emitter fused_matmul(Node& node) {
  const float alpha = node.real("alpha", 1);
  const bool transpose_a = node.flag("transA"), transpose_b = node.flag("transB");
  const bool rows_first_a = node.flag("transBatchA"), rows_first_b = node.flag("transBatchB");
  return [=](Builder&, Inputs in) {
    const Value a = rows_first_a ? move_axis(in[0], 0, -2) : in[0];
    const Value b = rows_first_b ? move_axis(in[1], 0, -2) : in[1];
    const auto flip = [](Value x, bool wanted) { return wanted && x.rank() > 1 ? move_axis(x, -1, -2) : x; };
    const Value y = a.rank() > 1 && b.rank() > 1 ? mil::matmul(a, b, transpose_a, transpose_b)
                                                 : dot(flip(a, transpose_a), flip(b, transpose_b));
    return alpha == 1 ? y : y * alpha;
  };
}

Emitter fused_conv(Node& node) {
  const ConvAttributes attributes(node);
  const auto activate = activation_of_convolution(node);
  return [=](Builder&, Inputs in) { return activate(plus(attributes.convolve(in[0], in[1], in[2]), in[3])); };
}

Emitter fused_gemm(Node& node) {
  return [activate = activation_of_product(node), gemm = builder_of("Gemm")(node)](Builder& b, Inputs in) {
    return activate(gemm(b, in)[0]);
  };
}

Value inverse_root_mean_square(Value x, const Ints& axes, float epsilon) {
  const Value wide = mil::at_least_fp32(x);
  return mil::rsqrt(mil::reduce_mean(wide * wide, axes, /*keep_dims=*/true) + epsilon);
}

Emitter simplified_layer_norm(Node& node) {
  const int64_t axis = node.integer("axis", -1);
  const float epsilon = node.real("epsilon", 1e-5F);
  const bool shows_statistics = node.has_output(1);
  const DType statistics = shows_statistics ? node.output_type(1) : DType::fp32;
  node.ignore("stash_type");
  return [=](Builder&, Inputs in) -> Outputs {
    const Value x = in[1].dtype() == in[0].dtype() ? in[0] : mil::at_least_fp32(in[0]);
    const Value gamma = mil::cast(in[1], x.dtype());
    const Ints axes = mil::iota(mil::wrap_axis(axis, x.rank()), x.rank());
    const Value y = gamma.shape() == x.shape().from(axes[0]) ? mil::rms_norm(x, gamma, axes, epsilon)
                                                             : mil::rms_norm(x, {}, axes, epsilon) * gamma;
    return {mil::cast(y, in[1].dtype()),
            shows_statistics ? mil::cast(inverse_root_mean_square(x, axes, epsilon), statistics) : Value()};
  };
}

// As in ONNX Runtime, a skip with another batch is repeated or cut to fit.
Value fitted_skip(Value skip, Value x) {
  if (x.rank() < 2 || skip.rank() < 2 || skip.shape().from(skip.rank() - 2) != x.shape().from(x.rank() - 2) ||
      (skip.count() == 0 && x.count() > 0)) {
    fail("the skip ", skip.shape(), " does not fit the input ", x.shape());
  }
  if (skip.count() == x.count()) return mil::reshape(skip, x.shape());
  const Shape matrix = x.shape().from(x.rank() - 2);
  if (skip.count() == mil::product(matrix)) return mil::reshape(skip, matrix);
  const Value repeated =
      mil::tile(mil::reshape(skip, {skip.count()}), {mil::ceil_div(x.count(), skip.count())});
  return mil::reshape(slice(repeated, 0, 0, x.count()), x.shape());
}

// The simplified variant does not subtract the mean and has no beta.
NodeBuilder skip_layer_norm(bool simplified) {
  return [=](Node& node) -> Emitter {
    const float epsilon = node.real("epsilon", 1e-12F);
    const bool shows_statistics = node.has_output(1) || node.has_output(2);
    return [=](Builder&, Inputs in) -> Outputs {
      const Value sum = plus(in[0], in[simplified ? 3 : 4]) + fitted_skip(in[1], in[0]);
      const Value y = simplified ? mil::rms_norm(sum, in[2], {-1}, epsilon)
                                 : mil::layer_norm(sum, in[2], in[3], {-1}, epsilon);
      if (!shows_statistics) return {y, {}, {}, sum};
      const Value wide = mil::at_least_fp32(sum);
      Value mean = mil::reduce_mean(wide, {-1}, /*keep_dims=*/true);
      if (simplified) mean = full(like(mean, 0), mean.shape());
      const Value inverse = inverse_root_mean_square(wide - mean, {-1}, epsilon);
      return {y, mil::cast(mean, DType::fp32), mil::cast(inverse, DType::fp32), sum};
    };
  };
}

// Sums the embeddings of words, positions and segments, and counts each entry's tokens. If `quantized`,
// the five tables are bytes, and their scales and then their zero points follow the mask.
NodeBuilder embed_layer_norm(bool quantized) {
  return [=](Node& node) -> Emitter {
    const float epsilon = node.real("epsilon", 1e-12F);
    node.ignore("mask_index_type");
    if (node.has_input(1) != node.has_input(4)) node.refuse("it has only one of segment ids and embeddings");
    return [=](Builder& b, Inputs in) -> Outputs {
      const auto table = [&](size_t i) {
        return quantized ? dequantize(in[i], {in[i + 6], in[i + 11]}) : in[i];
      };
      const Value words = in[0], mask = in[7];
      if (words.rank() != 2) fail("input_ids must have rank 2, but is ", words.shape());
      const Value places =
          in[8] && !quantized ? mil::gather(in[3], in[8], 0) : slice(table(3), 0, 0, words.dim(1));
      Value sum = mil::gather(table(2), words, 0) + places;
      if (in[1]) sum = sum + mil::gather(table(4), in[1], 0);
      const Value tokens = mask ? mil::cast(mil::equal(mask, like(mask, 1)), DType::int32) : mask;
      const Value lengths = mask ? mil::reduce_sum(tokens, {1}, /*keep_dims=*/false)
                                 : full(b.integer(0, DType::int32), {words.dim(0)});
      return {mil::layer_norm(sum, table(5), table(6), {-1}, epsilon), lengths, sum};
    };
  };
}

const Operators kOperators{
    {"com.microsoft.Gelu", biased_gelu(mil::kGeluExact)},
    {"com.microsoft.BiasGelu", biased_gelu(mil::kGeluExact)},
    {"com.microsoft.FastGelu", biased_gelu(mil::kGeluTanh)},
    {"com.microsoft.FusedMatMul", fused_matmul},
    {"com.microsoft.TransposeMatMul", fused_matmul},
    {"com.microsoft.FusedConv", fused_conv},
    {"com.microsoft.FusedGemm", fused_gemm},
    {"SimplifiedLayerNormalization", simplified_layer_norm},
    {"com.microsoft.SkipLayerNormalization", skip_layer_norm(/*simplified=*/false)},
    {"com.microsoft.SkipSimplifiedLayerNormalization", skip_layer_norm(/*simplified=*/true)},
    {"com.microsoft.EmbedLayerNormalization", embed_layer_norm(/*quantized=*/false)},
    {"com.microsoft.QEmbedLayerNormalization", embed_layer_norm(/*quantized=*/true)},
};

}  // namespace
}  // namespace coreml_ep::onnx
