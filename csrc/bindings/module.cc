#include "bindings/module.h"

#include <vector>

namespace coreml_ep::bindings {
namespace {

auto& parts() {
  static std::vector<void (*)(pybind11::module_&)> parts;
  return parts;
}

}  // namespace

Bindings::Bindings(void (*bind)(pybind11::module_& module)) { parts().push_back(bind); }

PYBIND11_MODULE(_core, module) {
  module.doc() = "The native core of onnxruntime-ep-coreml. It is private, and may change in any release.";
  for (const auto bind : parts()) bind(module);
}

}  // namespace coreml_ep::bindings
