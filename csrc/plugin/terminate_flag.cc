#include "plugin/terminate_flag.h"

#include <memory>
#include <optional>

namespace coreml_ep::plugin {
namespace {

constexpr size_t kSearchedBytes = 64;  // two ints and a string come before the flag

thread_local const bool* current = nullptr;

// The C API can set and clear the flag but not read it, so we look for the byte that follows those calls.
std::optional<size_t> find_offset() {
  const std::shared_ptr<OrtRunOptions> options(get<OrtRunOptions*>(api().CreateRunOptions),
                                               api().ReleaseRunOptions);
  const auto* bytes = reinterpret_cast<const unsigned char*>(options.get());
  for (size_t offset = 0; offset < kSearchedBytes; ++offset) {
    check(api().RunOptionsSetTerminate(options.get()));
    const unsigned char when_set = bytes[offset];
    check(api().RunOptionsUnsetTerminate(options.get()));
    if (when_set == 1 && bytes[offset] == 0) return offset;
  }
  return std::nullopt;
}

}  // namespace

void enter_run(const OrtRunOptions* options) {
  static const std::optional<size_t> offset = find_offset();
  current = options && offset ? reinterpret_cast<const bool*>(options) + *offset : nullptr;
}

void leave_run() { current = nullptr; }

const bool* terminate_flag() { return current; }

}  // namespace coreml_ep::plugin
