// Decides where each value of a plan lives: in a caller's buffer, in a constant, or in the arena.
// Views share their source's memory, a step may overwrite an operand that dies, and freed ranges are reused
// lowest first so that the working set stays in cache.
#pragma once

#include "cpu/step.h"

namespace coreml_ep::cpu {

struct Place {
  enum class Space : uint8_t { none, arena, input, output, constant };
  Space space = Space::none;
  int index = 0;  // which input, output or constant
  size_t offset = 0;
};

// A step with the values that it reads and writes.
struct Task {
  const Op* op;
  Values inputs;  // null where the step reads nothing
  Step step;
  size_t scratch_offset = 0;
  bool skipped = false;  // a view
};

struct MemoryPlan {
  std::vector<Place> places;  // by value
  std::vector<mil::Bytes> constants;
  size_t arena_bytes = 0;
};

MemoryPlan plan_memory(const mil::Program& program, std::vector<Task>& tasks);

}  // namespace coreml_ep::cpu
