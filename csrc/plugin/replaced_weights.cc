#include "plugin/replaced_weights.h"

namespace coreml_ep::plugin {

ReplacedWeights::ReplacedWeights(const OrtSessionOptions* options)
    : options_(get<OrtSessionOptions*>(api().CloneSessionOptions, options), api().ReleaseSessionOptions) {
  const std::shared_ptr<OrtMemoryInfo> memory(
      get<OrtMemoryInfo*>(api().CreateCpuMemoryInfo, OrtDeviceAllocator, OrtMemTypeDefault),
      api().ReleaseMemoryInfo);
  const int64_t size = 1;
  probe_.reset(get<OrtValue*>(api().CreateTensorWithDataAsOrtValue, memory.get(), &element_, sizeof(element_),
                              &size, /*shape_len=*/1, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT),
               api().ReleaseValue);
}

// The C API cannot list them, but it refuses to add a name twice.
bool ReplacedWeights::contains(const std::string& name) {
  const auto [answer, is_new] = answers_.try_emplace(name);
  if (is_new) answer->second = !succeeded(api().AddInitializer(options_.get(), name.c_str(), probe_.get()));
  return answer->second;
}

}  // namespace coreml_ep::plugin
