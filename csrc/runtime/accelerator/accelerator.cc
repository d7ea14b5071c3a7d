#include "runtime/accelerator/accelerator.h"

#include <atomic>

#ifdef __APPLE__
#include <TargetConditionals.h>
#endif

namespace coreml_ep::runtime {
namespace {

#ifdef __APPLE__
constexpr bool kMacOS = TARGET_OS_OSX;
#else
constexpr bool kMacOS = false;
#endif

std::atomic<const HostTable*> installed_host = nullptr;

}  // namespace

void install_host(const HostTable* table) { installed_host = table; }

std::optional<NoCoreML> why_no_core_ml() {
  if (const HostTable* host = installed_host) return host->why_no_core_ml();
  return NoCoreML{"it is reached through Python, and this process has not imported onnxruntime_ep_coreml",
                  kMacOS};
}

void warn_in_host(const std::string& message) {
  if (const HostTable* host = installed_host) host->warn(message.c_str());
}

bool host_is_interrupted() {
  const HostTable* host = installed_host;
  return host && host->interrupted();
}

void tell_host_of_failure() {
  if (const HostTable* host = installed_host) host->run_failed();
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
