// The operators that ONNX Runtime's quantiser puts between integer convolutions and products.
// Each is its float twin between dequantising and quantising.
#include "mil/ops/reduction.h"
#include "mil/ops/tensor.h"
#include "onnx/claim.h"
#include "onnx/ops/quantization.h"
#include "onnx/vocabulary.h"

namespace coreml_ep::onnx {
namespace {

// A tensor is followed by its scale and zero point.
Value real(Inputs in, size_t first) { return dequantize(in[first], {in[first + 1], in[first + 2]}); }

// The operands' triples come first, and then the result's scale and zero point.
NodeBuilder quantized(std::string_view twin, size_t operands) {
  return [=](Node& node) -> Emitter {
    const bool channels_last = node.flag("channels_last");
    return [=, emit = builder_of(twin)(node)](Builder& b, Inputs in) {
      Values reals;
      for (size_t i = 0; i < operands; ++i) reals.push_back(real(in, 3 * i));
      if (channels_last) reals[0] = mil::move_axis(reals[0], -1, 1);
      const Value y = emit(b, {reals})[0];
      return quantize(channels_last ? mil::move_axis(y, 1, -1) : y, {in[3 * operands], in[3 * operands + 1]},
                      in[0].dtype());
    };
  };
}

Emitter concat(Node& node) {
  const int64_t axis = node.require<int64_t>("axis");
  if (node.input_count() < 5 || node.input_count() % 3 != 2) node.refuse("its inputs are not triples");
  return [=](Builder&, Inputs in) {
    Values parts;
    for (size_t i = 2; i < in.size(); i += 3) parts.push_back(real(in, i));
    return quantize(mil::concat(parts, axis), {in[0], in[1]}, in[2].dtype());
  };
}

Value where(Inputs in) {
  return quantize(mil::select(in[0], real(in, 1), real(in, 4)), {in[7], in[8]}, in[1].dtype());
}

Emitter softmax(Node& node) {
  const bool flatten = node.require<int64_t>("opset") < 13;
  const int64_t given_axis = node.integer("axis", -1);
  return [=](Builder&, Inputs in) {
    const Value x = real(in, 0);
    const int64_t axis = mil::wrap_axis(given_axis, x.rank());
    const Value y =
        flatten ? mil::reshape(mil::softmax(flatten_at(x, axis), 1), x.shape()) : mil::softmax(x, axis);
    return quantize(y, {in[3], in[4]}, in[0].dtype());
  };
}

const Operators kOperators{
    {"com.microsoft.QLinearAdd", quantized("Add", 2)},
    {"com.microsoft.QLinearAveragePool", quantized("AveragePool", 1)},
    {"com.microsoft.QLinearConcat", concat},
    {"com.microsoft.QLinearGlobalAveragePool", quantized("GlobalAveragePool", 1)},
    {"com.microsoft.QLinearLeakyRelu", quantized("LeakyRelu", 1)},
    {"com.microsoft.QLinearMul", quantized("Mul", 2)},
    {"com.microsoft.QLinearSigmoid", quantized("Sigmoid", 1)},
    {"com.microsoft.QLinearSoftmax", softmax},
    {"com.microsoft.QLinearWhere", of_inputs(where)},
};

}  // namespace
}  // namespace coreml_ep::onnx
