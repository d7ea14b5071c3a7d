// Refuses work that cannot fit in the memory of this machine, or of its container, before any of it is
// allocated. The system may grant more than it has, and then kill the process that uses it.
#pragma once

#include "cpu/plan.h"

namespace coreml_ep::runtime {

size_t memory_limit();  // in bytes

// Fails if a table that a node makes, such as a Range, is too large.
void check_constant_fits(const mil::Type& type);

// Remembers the node that is most to blame, since planning consumes the program.
class RunCapacity {
 public:
  explicit RunCapacity(const mil::Program& program);
  void check(const cpu::Plan& plan, size_t working_bytes) const;

 private:
  int largest_node_ = -1;
  mil::Type largest_type_;
};

}  // namespace coreml_ep::runtime
