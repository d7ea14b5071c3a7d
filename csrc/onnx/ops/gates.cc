// The gates of language models that ONNX Runtime's tools write as single operators.
#include <cmath>

#include "mil/ops/reduction.h"
#include "mil/ops/tensor.h"
#include "mil/ops/wide.h"
#include "onnx/choice.h"
#include "onnx/ops/attention.h"
#include "onnx/ops/operand_shapes.h"

namespace coreml_ep::onnx {
namespace {

using mil::at_least_fp32;

Emitter gated_add(Node& node) {
  if (node.has_input(3)) node.refuse("it projects its gate, which only the CUDA provider does");
  return [](Builder&, Inputs in) {
    expect_shape(in[1], in[0].shape(), "Y");
    expect_shape(in[2], followed_by(leading_sizes(in[0], 1, "X"), {1}), "gate");
    return in[0] + in[1] * in[2];
  };
}

// A scale of C elements normalises each run of C along the last axis, such as a head.
Emitter gated_rms_norm(Node& node) {
  const float epsilon = node.real("epsilon", 1e-5F);
  const bool sigmoid = choice<bool>(node, "activation", {"silu|swish", "sigmoid"});
  return [=](Builder&, Inputs in) {
    const Value x = at_least_fp32(in[0]), gate = at_least_fp32(in[2]);
    const Shape rows = leading_sizes(x, 1, "X");
    const int64_t size = in[1].count();
    expect_shape(gate, x.shape(), "gate");
    if (size == 0 || x.dim(-1) % size != 0)
      fail("a scale of ", size, " elements does not divide the last axis of ", x.shape());
    const Value runs = mil::reshape(x, followed_by(rows, {x.dim(-1) / size, size}));
    const Value normed = mil::rms_norm(runs, mil::reshape(at_least_fp32(in[1]), {size}), {-1}, epsilon);
    return mil::cast(mil::reshape(normed, x.shape()) * (sigmoid ? mil::sigmoid(gate) : mil::silu(gate)),
                     in[0].dtype());
  };
}

Emitter scaled_silu(Node& node) {
  const float alpha = node.real("alpha", 1);
  const bool is_bf16 = dtype_of_onnx(node.input(0).onnx_type) == DType::bf16;
  return [=](Builder&, Inputs in) {
    expect_shape(in[1], {}, "scale");
    const Value x = at_least_fp32(in[0]);
    const Value scaled = mil::cast(in[1] ? x * at_least_fp32(in[1]) : x * alpha, in[0].dtype());
    if (!is_bf16) return mil::silu(scaled);
    // The operator rounds each step, which shows in bfloat16's 8 bits.
    const auto rounded = [](Value v) { return mil::cast(mil::cast(v, DType::bf16), DType::fp32); };
    return rounded(scaled) * rounded(mil::sigmoid(rounded(scaled)));
  };
}

// The decay and the update rate that LinearAttention takes.
Emitter linear_attention_gate(Node& node) {
  const bool has_rate = node.has_output(1);
  if (has_rate && !node.has_input(3)) node.refuse("it outputs beta without the input b");
  return [=](Builder&, Inputs in) -> Outputs {
    const Value a = at_least_fp32(in[0]);
    const auto per_head = [heads = a.dim(-1)](Value x, const char* name) {
      if (x.count() != heads) fail(name, " must have ", heads, " elements, but is ", x.shape());
      return mil::reshape(x, {heads});
    };
    const Value decay = mil::softplus(a + per_head(in[1], "dt_bias")) * per_head(in[2], "decay_scale");
    if (has_rate) expect_shape(in[3], a.shape(), "b");
    return {mil::cast(decay, in[0].dtype()), has_rate ? mil::sigmoid(in[3]) : Value()};
  };
}

// Each stream admits a shared value by how well its normalised key and query agree.
Emitter engram_gate(Node& node) {
  const float epsilon = node.real("epsilon", 1e-5F);
  const bool shows_normed = node.has_output(1);
  if (shows_normed && !node.has_input(5)) node.refuse("it outputs a norm without conv_norm_scale");
  return [=](Builder&, Inputs in) -> Outputs {
    const Value key = at_least_fp32(in[0]), query = at_least_fp32(in[1]);
    expect_rank(key, 4, "key");
    expect_shape(query, key.shape(), "query");
    expect_shape(in[2], {key.dim(0), key.dim(1), key.dim(3)}, "value");
    expect_shape(in[3], key.shape().from(2), "key_norm_scale");
    expect_shape(in[4], key.shape().from(2), "query_norm_scale");
    expect_shape(in[5], key.shape().from(2), "conv_norm_scale");
    const auto inverse_rms = [&](Value x) {
      return mil::rsqrt(mil::reduce_mean(x * x, {-1}, /*keep_dims=*/true) + epsilon);
    };
    // The gate jumps at 0. The norms come after the sum, so that their rounding cannot move a sum off 0.
    const Value terms = key * query * (at_least_fp32(in[3]) * at_least_fp32(in[4]));
    const Value score = mil::reduce_sum(terms, {-1}, /*keep_dims=*/true) * inverse_rms(key) *
                        inverse_rms(query) / std::sqrt(static_cast<double>(key.dim(3)));
    const Value root = mil::sign(score) * mil::sqrt(mil::maximum(mil::abs(score), like(score, 1e-6)));
    const Value gated = mil::sigmoid(root) * unsqueeze(at_least_fp32(in[2]), 2);
    const DType type = in[0].dtype();
    if (!shows_normed) return mil::cast(gated, type);
    const Value normed = mil::rms_norm(gated, {}, {-1}, epsilon) * at_least_fp32(in[5]);
    return {mil::cast(gated, type), mil::cast(normed, type)};
  };
}

const Operators kOperators{
    {"com.microsoft.EngramGate", engram_gate},
    {"com.microsoft.GatedAdd", gated_add},
    {"com.microsoft.GatedRMSNorm", gated_rms_norm},
    {"com.microsoft.LinearAttentionGate", linear_attention_gate},
    {"com.microsoft.ScaledSiLU", scaled_silu},
};

}  // namespace
}  // namespace coreml_ep::onnx
