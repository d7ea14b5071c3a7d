// The exception for faults in a model or its inputs, and a short way to word one.
// The layer that knows the ONNX node puts its name in front.
#pragma once

#include <stdexcept>
#include <string>

#include "mil/types.h"

namespace coreml_ep::mil {

struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <class Part>
void append_text(std::string& message, const Part& part) {
  if constexpr (std::is_convertible_v<Part, std::string_view>) {
    message += part;
  } else if constexpr (std::is_arithmetic_v<Part>) {
    message += std::to_string(part);
  } else {
    message += to_text(part);
  }
}

// Joins strings, numbers, shapes and types.
template <class... Parts>
std::string text(const Parts&... parts) {
  std::string message;
  (append_text(message, parts), ...);
  return message;
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  throw Error(text(parts...));
}

}  // namespace coreml_ep::mil
