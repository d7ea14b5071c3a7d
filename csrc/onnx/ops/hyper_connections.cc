// Hyper-connections, which widen a model's residual into C streams of H features. The streams come as
// [..., C, H], or as [..., C * H] where `num_branches` gives C. All arithmetic is in fp32.
#include "mil/ops/linear.h"
#include "mil/ops/reduction.h"
#include "mil/ops/tensor.h"
#include "mil/ops/wide.h"
#include "onnx/ops/operand_shapes.h"

namespace coreml_ep::onnx {
namespace {

using mil::at_least_fp32;

struct Streams {
  Streams(Value input, int64_t num_branches)
      : given(input),
        rows(leading_sizes(input, num_branches == 0 ? 2 : 1, "the streams")),
        count(num_branches == 0 ? input.dim(-2) : num_branches),
        features(input.dim(-1)) {
    if (num_branches < 0 || (num_branches > 0 && features % num_branches != 0))
      fail("cannot split ", input.shape(), " into ", num_branches, " branches");
    if (num_branches > 0) features /= num_branches;
    x = mil::reshape(at_least_fp32(input), per_row({count, features}));
  }

  Shape per_row(const Shape& last) const { return followed_by(rows, last); }

  // A factor for each stream or for each of its features, ready to broadcast to x.
  Value gate(Value factors, const char* name) const {
    const Shape& shape = factors.shape();
    if (shape == per_row({count}) || shape == per_row({count, 1}))
      return mil::reshape(at_least_fp32(factors), per_row({count, 1}));
    if (shape == x.shape() || shape == given.shape()) return mil::reshape(at_least_fp32(factors), x.shape());
    fail(name, " must be ", per_row({count}), ", ", per_row({count, 1}), " or ", x.shape(), ", but is ",
         shape);
  }

  Value as_given(Value y) const { return mil::cast(mil::reshape(y, given.shape()), given.dtype()); }

  Value given;
  Shape rows;
  int64_t count, features;
  Value x;  // [..., C, H]
};

Emitter branchwise_rms_norm(Node& node) {
  const int64_t branches = node.integer("num_branches", 0);
  const float epsilon = node.real("epsilon", 1e-5F);
  return [=](Builder&, Inputs in) {
    const Streams streams(in[0], branches);
    const Value scale = in[1] ? at_least_fp32(in[1]) : Value();
    const Shape shared{streams.features}, each{streams.count, streams.features}, flat{mil::product(each)};
    if (!scale || scale.shape() == shared)
      return streams.as_given(mil::rms_norm(streams.x, scale, {-1}, epsilon));
    if (scale.shape() != each && scale.shape() != flat)
      fail("scale must be ", shared, ", ", each, " or ", flat, ", but is ", scale.shape());
    return streams.as_given(mil::rms_norm(streams.x, {}, {-1}, epsilon) * mil::reshape(scale, each));
  };
}

// Sums the streams into the input of a block.
Emitter pre_mix(Node& node) {
  const int64_t branches = node.integer("num_branches", 0);
  const float scale = node.real("reduction_scale", 1);
  return [=](Builder&, Inputs in) {
    const Streams streams(in[0], branches);
    const Value sum = mil::reduce_sum(streams.x * streams.gate(in[1], "pre_mix"), {-2}, /*keep_dims=*/false);
    return mil::cast(sum * scale, in[0].dtype());
  };
}

// Mixes the streams with each other, and adds the output of a block to each.
Emitter post_mix(Node& node) {
  const int64_t branches = node.integer("num_branches", 0);
  return [=](Builder&, Inputs in) {
    const Streams streams(in[0], branches);
    expect_shape(in[1], streams.per_row({streams.features}), "block_output");
    expect_shape(in[3], streams.per_row({streams.count, streams.count}), "stream_mix");
    const Value mixed =
        in[3] ? mil::matmul(at_least_fp32(in[3]), streams.x, /*transpose_x=*/true, /*transpose_y=*/false)
              : streams.x;
    return streams.as_given(mixed + streams.gate(in[2], "post_mix") * unsqueeze(at_least_fp32(in[1]), -2));
  };
}

const Operators kOperators{
    {"com.microsoft.BranchwiseRMSNorm", branchwise_rms_norm},
    {"com.microsoft.HyperConnectionPostMix", post_mix},
    {"com.microsoft.HyperConnectionPreMix", pre_mix},
};

}  // namespace
}  // namespace coreml_ep::onnx
