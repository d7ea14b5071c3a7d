// Whether the calling thread computes with denormal floats or takes them for zero.
#pragma once

#include <cstdint>

namespace coreml_ep::cpu {

enum class Denormals : uint8_t { keep, flush };

// Sets the mode until it is destroyed. A thread's own mode cannot be trusted: ONNX Runtime leaves that of the
// process's first session on the thread that opened it.
class DenormalScope {
 public:
  explicit DenormalScope(Denormals wanted);
  DenormalScope(const DenormalScope&) = delete;
  DenormalScope& operator=(const DenormalScope&) = delete;
  ~DenormalScope();

 private:
  uint64_t saved_;
  bool changed_;
};

}  // namespace coreml_ep::cpu
