#include "onnx/element_types.h"

#include <algorithm>
#include <span>

#include "mil/ops/elementwise.h"
#include "mil/ops/wide.h"

namespace coreml_ep::onnx {
namespace {

// These convert between types themselves.
constexpr std::string_view kConverting[] = {"BitCast", "Cast", "CastLike", "Constant", "GatherBlockQuantized",
                                            "Shape",   "Size"};

// These move whole bytes of any type.
constexpr std::string_view kMoving[] = {"Concat",
                                        "ConcatFromSequence",
                                        "ConstantOfShape",
                                        "DepthToSpace",
                                        "DynamicSlice",
                                        "Expand",
                                        "ExpandDims",
                                        "Flatten",
                                        "Gather",
                                        "GatherElements",
                                        "GatherND",
                                        "Identity",
                                        "If",
                                        "Loop",
                                        "MemcpyFromHost",
                                        "MemcpyToHost",
                                        "OneHot",
                                        "Reshape",
                                        "ReverseSequence",
                                        "Scan",
                                        "SequenceAt",
                                        "SequenceConstruct",
                                        "SequenceEmpty",
                                        "SequenceErase",
                                        "SequenceInsert",
                                        "SequenceLength",
                                        "Slice",
                                        "SpaceToDepth",
                                        "Split",
                                        "SplitToSequence",
                                        "Squeeze",
                                        "Tile",
                                        "Transpose",
                                        "UnfoldTensor",
                                        "Unsqueeze",
                                        "Where"};

// These take elements of less than a byte that are not weights.
constexpr std::string_view kUnpacking[] = {"DequantizeLinear", "Identity", "QuantizeLinear", "Reshape",
                                           "Transpose"};

// The next two lists have what ONNX Runtime computes in such types, and the functions that are made of that.
constexpr std::string_view kOnUnsignedOrDoubles[] = {"Abs",
                                                     "Add",
                                                     "ArgMax",
                                                     "ArgMin",
                                                     "BitShift",
                                                     "BitwiseAnd",
                                                     "BitwiseNot",
                                                     "BitwiseOr",
                                                     "BitwiseXor",
                                                     "BlackmanWindow",
                                                     "CenterCropPad",
                                                     "Clip",
                                                     "CumProd",
                                                     "CumSum",
                                                     "Div",
                                                     "Equal",
                                                     "EyeLike",
                                                     "Greater",
                                                     "GreaterOrEqual",
                                                     "HammingWindow",
                                                     "HannWindow",
                                                     "Less",
                                                     "LessOrEqual",
                                                     "MatMul",
                                                     "Max",
                                                     "MelWeightMatrix",
                                                     "Min",
                                                     "Mod",
                                                     "Mul",
                                                     "MurmurHash3",
                                                     "Pad",
                                                     "RandomNormalLike",
                                                     "RandomUniformLike",
                                                     "Scatter",
                                                     "ScatterElements",
                                                     "ScatterND",
                                                     "Shrink",
                                                     "Sign",
                                                     "SparseToDenseMatMul",
                                                     "Sub",
                                                     "TensorScatter",
                                                     "TopK",
                                                     "Trilu"};

constexpr std::string_view kOnDoubles[] = {"AffineGrid",
                                           "BatchNormalization",
                                           "Bernoulli",
                                           "CDist",
                                           "Ceil",
                                           "Celu",
                                           "Cos",
                                           "DFT",
                                           "DeformConv",
                                           "Dropout",
                                           "Einsum",
                                           "Erf",
                                           "Exp",
                                           "Floor",
                                           "FusedMatMul",
                                           "Gelu",
                                           "Gemm",
                                           "GridSample",
                                           "GroupNormalization",
                                           "Inverse",
                                           "IsInf",
                                           "IsNaN",
                                           "LayerNormalization",
                                           "Log",
                                           "LogSoftmax",
                                           "LpNormalization",
                                           "MaxPool",
                                           "Mean",
                                           "MeanVarianceNormalization",
                                           "Neg",
                                           "NegativeLogLikelihoodLoss",
                                           "Pow",
                                           "RMSNormalization",
                                           "RandomNormal",
                                           "RandomUniform",
                                           "Range",
                                           "Reciprocal",
                                           "ReduceL1",
                                           "ReduceL2",
                                           "ReduceLogSum",
                                           "ReduceLogSumExp",
                                           "ReduceMax",
                                           "ReduceMean",
                                           "ReduceMin",
                                           "ReduceProd",
                                           "ReduceSum",
                                           "ReduceSumSquare",
                                           "Relu",
                                           "RoiAlign",
                                           "Round",
                                           "STFT",
                                           "Sigmoid",
                                           "SimplifiedLayerNormalization",
                                           "Sin",
                                           "SkipLayerNormalization",
                                           "SkipSimplifiedLayerNormalization",
                                           "Softmax",
                                           "SoftmaxCrossEntropyLoss",
                                           "Sqrt",
                                           "Sum",
                                           "SwiGLU",
                                           "Swish",
                                           "Tanh"};

bool is_among(const GraphNode& node, std::span<const std::string_view> names) {
  return std::ranges::find(names, node.op_type) != names.end();
}

bool is_written_for(const GraphNode& node, DType stored, bool is_exponent) {
  if (is_among(node, kConverting)) return true;
  if (mil::bits_of(stored) < 8) return is_among(node, kUnpacking);
  if (is_among(node, kMoving)) return true;
  if (mil::is_storage(stored)) return node.domain.empty() || stored == DType::bf16;
  return is_exponent || is_among(node, kOnUnsignedOrDoubles) ||
         (stored == DType::fp64 && is_among(node, kOnDoubles));
}

// Whether the value needs more than any builder does by itself.
bool admit(Node& node, int index, bool is_weight) {
  const GraphValue& value = node.graph().values[index];
  const DType stored = *dtype_of_onnx(value.onnx_type);
  if (!mil::is_cpu_only(stored) && (!mil::is_coded(stored) || is_weight)) return false;
  // QMoE's 8-bit scales are read as fp32, so constant ones leave no trace of their type in the program.
  const bool is_expert_scale = node.op_type() == "QMoE" && mil::bits_of(stored) == 8;
  if (is_expert_scale && value.is_constant) return true;
  const std::string type = onnx_type_name(value.onnx_type);
  const bool is_exponent =
      node.op_type() == "Pow" && index != node.source().inputs[0] && index != node.source().outputs[0];
  if (!is_expert_scale && !is_written_for(node.source(), stored, is_exponent))
    node.refuse(node.op_type(), " is not supported for ", type);
  node.only_on_cpu(mil::is_cpu_only(stored) ? "it uses " + type + ", a type that Core ML lacks"
                                            : "Core ML has 4-bit values only as weights");
  return mil::is_coded(stored);
}

}  // namespace

DType seen_type(const GraphNode& node, DType stored) {
  if (!mil::is_storage(stored) || is_among(node, kConverting)) return stored;
  return mil::bits_of(stored) >= 8 && is_among(node, kMoving) ? stored : mil::working_type(stored);
}

Emitter with_stored_types(Node& node, Emitter emitter, bool takes_four_bit_weights) {
  const GraphNode& source = node.source();
  bool has_codes = false;
  std::vector<std::optional<DType>> results(node.output_count());
  for (size_t i = 0; i < node.input_count(); ++i) {
    if (!node.has_input(i)) continue;
    node.input_type(i);
    has_codes |= admit(node, source.inputs[i], takes_four_bit_weights && node.input(i).is_constant);
  }
  for (size_t i = 0; i < node.output_count(); ++i) {
    if (!node.has_output(i)) continue;
    node.output_type(i);
    has_codes |= admit(node, source.outputs[i], /*is_weight=*/false);
    results[i] = dtype_of_onnx(node.output(i).onnx_type);
  }
  if (!has_codes || is_among(source, kConverting)) return emitter;
  const auto is_hidden = [moves = is_among(source, kMoving)](DType stored) {
    return mil::is_coded(stored) && (!moves || mil::bits_of(stored) < 8);
  };
  return [=, emitter = std::move(emitter)](Builder& b, Inputs in) {
    Values operands = in.values;
    for (size_t i = 0; i < operands.size(); ++i) {
      if (in[i] && is_hidden(in[i].dtype())) operands[i] = mil::cast(in[i], mil::working_type(in[i].dtype()));
    }
    Outputs out = emitter(b, {operands});
    for (size_t i = 0; i < std::min(out.size(), results.size()); ++i) {
      if (out[i] && results[i] && is_hidden(*results[i])) out[i] = mil::cast(out[i], *results[i]);
    }
    return out;
  };
}

}  // namespace coreml_ep::onnx
