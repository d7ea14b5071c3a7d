#include "onnx/graph.h"

#include "mil/error.h"

namespace coreml_ep::onnx {
namespace {

using enum mil::DType;

struct OnnxType {
  std::string_view name;
  std::optional<mil::DType> dtype;
};

// By TensorProto.DataType.
constexpr OnnxType kOnnxTypes[] = {
    {"undefined"},      {"float", fp32},  {"uint8", uint8}, {"int8", int8},     {"uint16", uint16},
    {"int16", int16},   {"int32", int32}, {"int64", int64}, {"string"},         {"bool", boolean},
    {"float16", fp16},  {"double"},       {"uint32"},       {"uint64"},         {"complex64"},
    {"complex128"},     {"bfloat16"},     {"float8e4m3fn"}, {"float8e4m3fnuz"}, {"float8e5m2"},
    {"float8e5m2fnuz"}, {"uint4", uint4}, {"int4", int4},   {"float4e2m1"},     {"float8e8m0"},
    {"uint2"},          {"int2"}};

bool is_known(int64_t code) { return code >= 0 && code < std::ssize(kOnnxTypes); }

}  // namespace

std::optional<mil::DType> dtype_of_onnx(int64_t code) {
  return is_known(code) ? kOnnxTypes[code].dtype : std::nullopt;
}

std::string onnx_type_name(int64_t code) {
  return is_known(code) ? mil::text(kOnnxTypes[code].name) : mil::text("type ", code);
}

}  // namespace coreml_ep::onnx
