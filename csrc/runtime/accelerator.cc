#include "runtime/accelerator.h"

#include <atomic>

namespace coreml_ep::runtime {
namespace {

std::atomic<const HostTable*> installed_host = nullptr;

}  // namespace

void install_host(const HostTable* table) { installed_host = table; }

bool has_core_ml() {
  const HostTable* host = installed_host;
  return host && host->has_core_ml();
}

void warn_in_host(const std::string& message) {
  if (const HostTable* host = installed_host) host->warn(message.c_str());
}

std::shared_ptr<Accelerator> Accelerator::create(const OptionValues& options) {
  const HostTable* host = installed_host;
  if (!host) {
    mil::fail("Backend=", options.at("Backend"),
              " runs through Python, and this process has not imported onnxruntime_ep_coreml. Use "
              "Backend=CPU, or write a Core ML package with `ort-coreml export` and load that.");
  }
  return host->create(options);
}

}  // namespace coreml_ep::runtime
