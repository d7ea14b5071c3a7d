// A step is what a plan runs for one op. A Prepare function studies the op once and returns its step.
// A step captures by value, because the program is gone when it runs, and it never allocates.
#pragma once

#include <functional>

#include "cpu/machine/threads.h"
#include "mil/builder.h"

namespace coreml_ep::cpu {

using mil::DType;
using mil::fail;
using mil::Ints;
using mil::Op;
using mil::Shape;
using mil::Value;
using mil::Values;

// Tensors are dense and row-major. They may be the host's, so kernels assume no alignment or slack.
struct Call {
  const void* const* inputs;  // one per operand; null for absent and packed ones
  void* const* outputs;
  std::byte* scratch;  // Step::scratch_bytes, aligned to 64 and followed by 64 readable bytes
  const Threads& threads;

  template <class T = float>
  const T* in(size_t i) const {
    return static_cast<const T*>(inputs[i]);
  }
  template <class T = float>
  T* out(size_t i = 0) const {
    return static_cast<T*>(outputs[i]);
  }
};

struct Step {
  std::function<void(const Call&)> run;
  size_t scratch_bytes = 0;
  // Bits by operand.
  uint32_t packed = 0;     // constants that the step holds packed, and does not read
  uint32_t overwrite = 0;  // operands whose memory may serve as the first output, if sizes match
  // Set if the output is just the first operand's bytes from this offset. The plan then may skip `run`.
  std::optional<size_t> view = std::nullopt;
  int64_t flops = 0;  // the arithmetic, if it is much more than the output's size
};

// What the session asks of the back end.
struct Settings {
  // For the Simulator: round wherever the program says fp16, as a device would, and add no rounding of
  // Winograd's. Otherwise fp16 is computed in fp32.
  bool as_written = false;
  bool bfloat16 = false;  // matrix products may use bf16 operands
  bool xnnpack = false;
};

// Steps never see empty outputs, nor fp16 unless the op's domain is `any`.
using Prepare = Step (*)(const Op& op);

// Each file of steps lists them in one of these at namespace scope.
struct Steps {
  Steps(std::initializer_list<std::pair<const mil::OpDef*, Prepare>> steps);
};
Prepare find_step(const mil::OpDef& def);

}  // namespace coreml_ep::cpu
