// Shows a sparse input to the rest of the code as the plain tensors that it is made of.
#pragma once

#include "plugin/api.h"
#include "runtime/importer.h"

namespace coreml_ep::plugin {

// By onnx::SparsePart. `type` is that of a sparse tensor.
std::vector<onnx::GraphValue> sparse_parts(std::string_view name, const OrtTypeInfo* type);

// The elements stay ONNX Runtime's.
runtime::Tensor view_of(const OrtValue* sparse, onnx::SparsePart part);

}  // namespace coreml_ep::plugin
