// Operators that ONNX Runtime keeps for old models: ONNX's experimental ones up to opset 9, and its own from
// before the standard had their like. Most are another operator with other arguments.
#include "mil/ops/tensor.h"
#include "onnx/claim.h"
#include "onnx/vocabulary.h"

namespace coreml_ep::onnx {
namespace {

NodeBuilder same_as(std::string_view name) {
  return [=](Node& node) { return builder_of(name)(node); };
}

NodeBuilder with_alpha_and_beta(Value (*function)(Value x, double alpha, double beta)) {
  return [=](Node& node) -> Emitter {
    const auto alpha = node.require<float>("alpha"), beta = node.require<float>("beta");
    return [=](Builder&, Inputs in) { return function(in[0], alpha, beta); };
  };
}

Emitter scale(Node& node) {
  return [factor = node.real("scale", 1)](Builder&, Inputs in) { return in[0] * factor; };
}

Emitter image_scaler(Node& node) {
  const float factor = node.real("scale", 1);
  const auto bias = node.require<std::vector<float>>("bias");
  return [=](Builder& b, Inputs in) {
    const Value x = in[0];
    if (x.rank() != 4 || x.dim(1) != std::ssize(bias))
      fail(bias.size(), " biases do not suit the image ", x.type());
    return x * factor + mil::cast(b.floats({x.dim(1), 1, 1}, bias), x.dtype());
  };
}

// `border` is left, top, right, bottom. `scale` is a height and a width, in place of the last two.
Emitter crop(Node& node) {
  const Ints border = node.ints("border"), size = node.ints("scale");
  if (border.size() != 4 || (!size.empty() && size.size() != 2))
    node.refuse("it needs four borders, and two sizes or none");
  return [=](Builder&, Inputs in) {
    if (in[0].rank() != 4) fail(in[0].type(), " is not an image of rank 4");
    const Value rows =
        mil::slice(in[0], 2, border[1], size.empty() ? in[0].dim(2) - border[3] : border[1] + size[0]);
    return mil::slice(rows, 3, border[0], size.empty() ? in[0].dim(3) - border[2] : border[0] + size[1]);
  };
}

Emitter expand_dims(Node& node) {
  node.needs_value(1);
  return [](Builder&, Inputs in) { return mil::unsqueeze(in[0], in[1].integer()); };
}

Emitter max_pool_with_channels_last(Node& node) {
  return [pool = builder_of("MaxPool")(node)](Builder& b, Inputs in) {
    return mil::move_axis(pool(b, {Values{mil::move_axis(in[0], -1, 1)}})[0], 1, -1);
  };
}

// PyTorch's unfold: windows along one axis, whose elements make a new last axis.
Emitter unfold(Node& node) {
  const int64_t given_axis = node.integer("dim", -1), size = node.require<int64_t>("size"),
                step = node.integer("step", 1);
  return [=](Builder& b, Inputs in) {
    const int64_t axis = mil::wrap_axis(given_axis, in[0].rank()), length = in[0].dim(axis);
    if (size < 1 || size > length || step < 1)
      fail("windows of ", size, " every ", step, " do not fit ", in[0].type());
    const Value starts =
        mil::arange(b, (length - size) / step + 1) * static_cast<double>(std::min(step, length));
    return mil::move_axis(mil::gather(in[0], mil::unsqueeze(starts, 1) + mil::arange(b, size), axis),
                          axis + 1, -1);
  };
}

const Operators kOperators{
    {"Affine", with_alpha_and_beta([](Value x, double a, double b) { return x * a + b; })},
    {"Crop", crop},
    {"DynamicSlice", same_as("Slice")},
    {"ImageScaler", image_scaler},
    {"ParametricSoftplus",
     with_alpha_and_beta([](Value x, double a, double b) { return mil::softplus(x * b) * a; })},
    {"Scale", scale},
    {"ScaledTanh", with_alpha_and_beta([](Value x, double a, double b) { return mil::tanh(x * b) * a; })},
    {"com.microsoft.ExpandDims", expand_dims},
    {"com.microsoft.GatherND", same_as("GatherND")},
    {"com.microsoft.NhwcMaxPool", max_pool_with_channels_last},
    {"com.microsoft.Pad", same_as("Pad")},
    {"com.microsoft.SampleOp", same_as("Identity")},
    {"com.microsoft.UnfoldTensor", unfold},
};

}  // namespace
}  // namespace coreml_ep::onnx
