// Matrix products and convolutions of 8-bit tensors. Their sums are exact, and scaled afterwards in fp32.
#include "mil/ops/convolution.h"
#include "mil/ops/elementwise.h"
#include "mil/ops/linear.h"
#include "mil/ops/quantized.h"
#include "mil/ops/tensor.h"
#include "onnx/ops/many_axes.h"
#include "onnx/ops/quantization.h"
#include "onnx/vocabulary.h"

namespace coreml_ep::onnx {
namespace {

// A scale or zero point with one element, as a scalar.
Value scalar_if_single(Value parameter) {
  return parameter && parameter.count() == 1 ? mil::reshape(parameter, {}) : parameter;
}

// For the left operand of a product, a vector has one element per row.
Value per_row(Value parameter) {
  parameter = scalar_if_single(parameter);
  return parameter && parameter.rank() == 1 ? unsqueeze(parameter, 1) : parameter;
}

// NumPy's matmul. `finish` sees the sums before the axes that vectors gained are dropped.
template <class Finish>
Value multiply(Value x, Value y, Value x_zero, Value y_zero, const Finish& finish) {
  Value result =
      finish(mil::matmul_integer(x.rank() == 1 ? unsqueeze(x, 0) : x, y.rank() == 1 ? unsqueeze(y, 1) : y,
                                 per_row(x_zero), scalar_if_single(y_zero)));
  if (x.rank() == 1) result = squeeze(result, -2);
  return y.rank() == 1 ? squeeze(result, -1) : result;
}

Value product_of_scales(Value x_scale, Value y_scale) {
  return mil::cast(per_row(x_scale), DType::fp32) * mil::cast(scalar_if_single(y_scale), DType::fp32);
}

Value requantize(Value sums, Value scale, Value output_scale, Value zero_point) {
  const Value steps = mil::cast(sums, DType::fp32) * (scale / mil::cast(per_row(output_scale), DType::fp32));
  if (zero_point.count() > 1)
    return to_quantized(steps, like(steps, 1), per_row(zero_point), zero_point.dtype());
  return quantize(steps, {like(steps, 1), zero_point}, zero_point.dtype());
}

Value matmul_integer(Inputs in) {
  return multiply(in[0], in[1], in[2], in[3], [](Value sums) { return sums; });
}

Value qlinear_matmul(Inputs in) {
  return multiply(in[0], in[3], in[2], in[5], [&](Value sums) {
    return requantize(sums, product_of_scales(in[1], in[4]), in[6], in[7]);
  });
}

// ONNX Runtime's optimiser passes the scales in the order in which the model multiplied them.
Value matmul_integer_to_float(Inputs in) {
  const bool swapped = in[2].count() > 1 && in[3].count() == 1;
  return multiply_to_float(in[0], in[1], in[swapped ? 3 : 2], in[swapped ? 2 : 3], in[4], in[5], in[6]);
}

Value dynamic_quantize_matmul(Inputs in) {
  const Values x = in[0].count() > 0 ? mil::dynamic_quantize(in[0])
                                     : Values{mil::cast(in[0], DType::uint8), like(in[0], 1), Value()};
  return multiply_to_float(x[0], in[1], x[1], in[2], x[2], in[3], in[4]);
}

// Without a zero point the result is float. Without a scale, that is 1.
Emitter qgemm(Node& node) {
  const float alpha = node.real("alpha", 1);
  const bool transpose_a = node.flag("transA"), transpose_b = node.flag("transB");
  return [=](Builder&, Inputs in) {
    const auto turned = [](Value x, bool wanted) { return wanted ? mil::transpose(x, {1, 0}) : x; };
    return multiply(turned(in[0], transpose_a), turned(in[3], transpose_b), in[2], in[5], [&](Value sums) {
      if (in[6]) sums = sums + in[6];
      const Value scale = product_of_scales(in[1] * alpha, in[4]);
      if (in[8]) return requantize(sums, scale, in[7] ? in[7] : like(scale, 1), in[8]);
      return mil::cast(sums, DType::fp32) * (in[7] ? scale / scalar_if_single(in[7]) : scale);
    });
  };
}

// The sums, with channels last.
Value convolve(const ConvAttributes& attributes, Value x, Value weight, Value x_zero, Value weight_zero) {
  const Window window = attributes.window(x, weight);
  if (x.dim(1) == 0 && weight.dim(1) == 0) {
    Shape shape =
        mil::window_output(x.shape().from(2), window.kernel, window.strides, window.pad, window.dilations);
    shape.insert(0, x.dim(0));
    shape.push_back(weight.dim(0));
    return mil::full(x.builder().integer(0, DType::int32), shape);
  }
  const auto sums = [&](Value image, Value filters, const Window& w) {
    return mil::conv_integer(image, filters, scalar_if_single(x_zero), scalar_if_single(weight_zero),
                             w.strides, w.pad, w.dilations, attributes.groups);
  };
  if (window.axes() <= kMaxWindowAxes) return sums(x, weight, window);
  const auto channels_first = [&](Value image, Value filters, const Window& w) {
    return move_axis(sums(image, filters, w), -1, 1);
  };
  const Value padding = x_zero ? mil::reshape(x_zero, {}) : like(x, 0);
  return move_axis(convolve_any_axes(x, weight, window, padding, channels_first), 1, -1);
}

Emitter conv_integer(Node& node) {
  const ConvAttributes attributes(node);
  return
      [=](Builder&, Inputs in) { return move_axis(convolve(attributes, in[0], in[1], in[2], in[3]), -1, 1); };
}

Emitter qlinear_conv(Node& node) {
  const ConvAttributes attributes(node);
  return [=](Builder&, Inputs in) {
    for (const size_t i : {1, 6, 7}) {
      if (in[i].count() != 1) fail("only the weight may have a scale or zero point per channel");
    }
    const Window window = attributes.window(in[0], in[3]);
    if (window.axes() <= kMaxWindowAxes &&
        std::ranges::all_of(in.values.subspan(1), [](Value v) { return !v || v.constant(); })) {
      return mil::conv_quantized(in[0], in[3], scalar_if_single(in[2]), scalar_if_single(in[5]), in[8],
                                 product_of_scales(in[1], in[4]) / scalar_if_single(in[6]),
                                 scalar_if_single(in[7]), window.strides, window.pad, window.dilations,
                                 attributes.groups);
    }
    const Value sums = convolve(attributes, in[0], in[3], in[2], in[5]);
    const Value y = requantize(in[8] ? sums + in[8] : sums, product_of_scales(in[1], in[4]), in[6], in[7]);
    return move_axis(y, -1, 1);
  };
}

// The form that ONNX Runtime's optimiser writes, whose activations may have their channels last.
Emitter contrib_qlinear_conv(Node& node) {
  if (!node.flag("channels_last")) return qlinear_conv(node);
  return [convolve = qlinear_conv(node)](Builder& b, Inputs in) {
    Values operands = in.values;
    operands[0] = move_axis(in[0], -1, 1);
    return move_axis(convolve(b, {operands})[0], 1, -1);
  };
}

Value matmul_integer_16(Inputs in) {
  return mil::dot(mil::cast(in[0], DType::int32), mil::cast(in[1], DType::int32));
}

const Operators kOperators{
    {"MatMulInteger", of_inputs(matmul_integer)},
    {"QLinearMatMul", of_inputs(qlinear_matmul)},
    {"ConvInteger", conv_integer},
    {"QLinearConv", qlinear_conv},
    {"com.microsoft.QLinearConv", contrib_qlinear_conv},
    {"com.microsoft.MatMulInteger16", of_inputs(matmul_integer_16)},
    {"com.microsoft.QGemm", qgemm},
    {"com.microsoft.MatMulIntegerToFloat", of_inputs(matmul_integer_to_float)},
    {"com.microsoft.DynamicQuantizeMatMul", of_inputs(dynamic_quantize_matmul)},
};

}  // namespace

Value multiply_to_float(Value x, Value y, Value x_scale, Value y_scale, Value x_zero, Value y_zero,
                        Value bias) {
  return multiply(x, y, x_zero, y_zero, [&](Value sums) {
    const Value scaled = mil::cast(sums, DType::fp32) * product_of_scales(x_scale, y_scale);
    return mil::cast(bias ? scaled + mil::cast(bias, DType::fp32) : scaled, x_scale.dtype());
  });
}

}  // namespace coreml_ep::onnx
