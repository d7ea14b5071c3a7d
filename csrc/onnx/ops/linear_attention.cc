// The attention of models that carry a state of fixed size in place of a KV cache. It is computed in fp32.
#include "onnx/ops/linear_attention.h"

#include <cmath>

#include "mil/ops/elementwise.h"
#include "mil/ops/linear_attention.h"
#include "mil/ops/tensor.h"
#include "mil/ops/wide.h"
#include "onnx/ops/attention.h"
#include "onnx/ops/operand_shapes.h"

namespace coreml_ep::onnx {

UpdateRule::UpdateRule(Node& node) : given_scale(node.real("scale", 0)) {
  const std::string name = node.text("update_rule", "gated_delta");
  gated = name == "gated" || name == "gated_delta";
  delta = name == "delta" || name == "gated_delta";
  if (!gated && !delta && name != "linear") node.refuse("its update rule ", name, " is unknown");
  if ((gated && !node.has_input(kDecay)) || (delta && !node.has_input(kBeta)))
    node.refuse("its inputs do not match the update rule ", name);
  node.ignore("chunk_size");  // a hint for speed
}

double UpdateRule::scale(int64_t key_size) const {
  return given_scale != 0 ? given_scale : 1 / std::sqrt(static_cast<double>(key_size));
}

namespace {

using mil::at_least_fp32;

Emitter linear_attention(Node& node) {
  const UpdateRule rule(node);
  const auto query_heads = node.require<int64_t>("q_num_heads"),
             heads = node.require<int64_t>("kv_num_heads");
  if (heads < 1 || query_heads < 1 || (query_heads % heads != 0 && heads % query_heads != 0))
    node.refuse("its query heads do not divide among its key heads");
  if (node.flag("state_window") || node.has_output(2)) node.refuse("it outputs the states of several tokens");

  return [=](Builder&, Inputs in) -> Outputs {
    const auto split = [&](size_t i, int64_t count) { return with_heads(at_least_fp32(in[i]), count); };
    const Value query = split(0, query_heads), value = split(2, heads);
    const int64_t batch = query.dim(0), length = query.dim(1), size = query.dim(3);
    if (size == 0 || value.dim(3) == 0) fail("the heads of the query and the value must not be empty");
    const Value key = split(1, in[1].dim(-1) / size);
    const Shape state_shape{batch, heads, size, value.dim(3)};
    expect_shape(in[3], state_shape, "past_state");
    const Value state = in[3] ? at_least_fp32(in[3]) : full(like(query, 0), state_shape);
    const Shape output_shape{batch, length, std::max(query_heads, heads) * value.dim(3)};
    const DType state_type = (in[3] ? in[3] : in[0]).dtype();
    if (query.count() == 0) return {full(like(in[0], 0), output_shape), mil::cast(state, state_type)};

    Value beta = rule.delta ? at_least_fp32(in[UpdateRule::kBeta]) : Value();
    if (beta && beta.shape() == Shape{batch, length, 1}) beta = broadcast_to(beta, {batch, length, heads});
    const Values out = mil::linear_attention(state, query, key, value,
                                             rule.gated ? split(UpdateRule::kDecay, heads) : Value(), beta,
                                             /*offsets=*/{}, rule.scale(size), /*shows_updates=*/false);
    return {mil::cast(mil::reshape(out[1], output_shape), in[0].dtype()), mil::cast(out[0], state_type)};
  };
}

const Operators kOperators{
    {"LinearAttention", linear_attention},
    {"com.microsoft.LinearAttention", linear_attention},
};

}  // namespace
}  // namespace coreml_ep::onnx
