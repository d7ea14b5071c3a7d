#include "runtime/accelerator.h"

namespace coreml_ep::runtime {

bool has_core_ml() { return false; }

void warn_in_host(const std::string&) {}

std::shared_ptr<Accelerator> Accelerator::create(const OptionValues& options) {
  mil::fail("Backend=", options.at("Backend"), " is not available. Use Backend=CPU.");
}

}  // namespace coreml_ep::runtime
