// Turns a program into one that a plan can run: no fp16 arithmetic, no op without a step, and
// everything that the passes fuse.
#pragma once

#include "cpu/step.h"

namespace coreml_ep::cpu {

void run_passes(mil::Program& program, mil::Context& context, const Settings& settings);

std::vector<std::string_view> pass_names();  // of the optional passes

}  // namespace coreml_ep::cpu
