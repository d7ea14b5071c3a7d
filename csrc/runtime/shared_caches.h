// IOBinding can make one buffer a KV cache's past and present. ONNX Runtime then writes only the new rows,
// and so does the CPU back end where it can. Any other run works from a copy of the past and writes the whole
// present, so the rows that it should have left alone are put back from that copy.
#pragma once

#include "cpu/plan.h"

namespace coreml_ep::runtime {

class SharedCaches {
 public:
  static bool can_occur_in(const mil::Program& program);
  SharedCaches(mil::Program program, mil::Context& context);

  // Call after a run. `bound` is what the caller gave, and `inputs` what the run read.
  void restore(std::span<const void* const> bound, std::span<const void* const> inputs,
               std::span<void* const> outputs) const;

 private:
  struct Cache {
    size_t input, output;
    mil::Type type;
    int64_t new_rows;
  };
  static std::vector<Cache> find(const mil::Program& program);

  std::vector<Cache> caches_;
  std::optional<cpu::Plan> first_new_rows_;  // computes int32[batch] for each cache
};

}  // namespace coreml_ep::runtime
