#include "plugin/sparse_input.h"

namespace coreml_ep::plugin {
namespace {

using onnx::SparsePart;

template <class Function, class... Arguments>
mil::Type type_from(Function function, Arguments... arguments) {
  const std::shared_ptr<OrtTensorTypeAndShapeInfo> info(
      get<OrtTensorTypeAndShapeInfo*>(function, arguments...), api().ReleaseTensorTypeAndShapeInfo);
  mil::Shape shape(get<size_t>(api().GetDimensionsCount, info.get()));
  check(api().GetDimensions(info.get(), shape.data(), shape.size()));
  const auto element = get<ONNXTensorElementDataType>(api().GetTensorElementType, info.get());
  return {onnx::dtype_of_onnx(element).value_or(runtime::kOpaque), shape};
}

runtime::Tensor indices_of(const OrtValue* sparse, OrtSparseIndicesFormat which) {
  size_t count = 0;
  return {type_from(api().GetSparseTensorIndicesTypeShape, sparse, which),
          get<const void*>(api().GetSparseTensorIndices, sparse, which, &count)};
}

}  // namespace

std::vector<onnx::GraphValue> sparse_parts(std::string_view name, const OrtTypeInfo* type) {
  const auto* tensor = get<const OrtTensorTypeAndShapeInfo*>(api().CastTypeInfoToTensorInfo, type);
  const int element = get<ONNXTensorElementDataType>(api().GetTensorElementType, tensor);
  const auto part = [&](SparsePart which, const char* suffix, int onnx_type) {
    return onnx::GraphValue{.name = mil::text(name, suffix), .onnx_type = onnx_type, .sparse_part = which};
  };
  return {part(SparsePart::extent, "", element), part(SparsePart::elements, " (elements)", element),
          part(SparsePart::places, " (places)", ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64),
          part(SparsePart::row_starts, " (row starts)", ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64)};
}

runtime::Tensor view_of(const OrtValue* sparse, SparsePart part) {
  const auto format = get<OrtSparseFormat>(api().GetSparseTensorFormat, sparse);
  const bool is_coo = format == ORT_SPARSE_COO;
  if (!is_coo && format != ORT_SPARSE_CSRC) mil::fail("A sparse input must be in the COO or the CSR format.");
  if (part == SparsePart::extent) {
    mil::Type type = type_from(api().GetTensorTypeAndShape, sparse);
    type.shape.push_back(0);
    return {type};
  }
  if (part == SparsePart::elements) {
    return {type_from(api().GetSparseTensorValuesTypeAndShape, sparse),
            get<const void*>(api().GetSparseTensorValues, sparse)};
  }
  if (part == SparsePart::places)
    return indices_of(sparse, is_coo ? ORT_SPARSE_COO_INDICES : ORT_SPARSE_CSR_INNER_INDICES);
  return is_coo ? runtime::Tensor{{mil::DType::int64, {0}}}
                : indices_of(sparse, ORT_SPARSE_CSR_OUTER_INDICES);
}

}  // namespace coreml_ep::plugin
