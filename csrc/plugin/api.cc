#include "plugin/api.h"

#include "mil/error.h"

namespace coreml_ep::plugin {
namespace {

const OrtApi* loaded_api = nullptr;

}  // namespace

bool load_api(const OrtApiBase& base) {
  loaded_api = base.GetApi(kApiVersion);
  return loaded_api != nullptr;
}

const OrtApi& api() { return *loaded_api; }

void check(OrtStatus* status) {
  if (!status) return;
  const std::string message = api().GetErrorMessage(status);
  api().ReleaseStatus(status);
  throw mil::Error(message);
}

bool succeeded(OrtStatus* status) {
  if (status) api().ReleaseStatus(status);
  return status == nullptr;
}

}  // namespace coreml_ep::plugin
