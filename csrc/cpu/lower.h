// Turns a program into one that the kernels can run: no fp16 arithmetic, no op without a kernel, and
// everything that the registered passes fuse.
#pragma once

#include "cpu/step.h"

namespace coreml_ep::cpu {

void lower(mil::Program& program, mil::Context& context, const Settings& settings);

std::vector<std::string_view> pass_names();  // of the registered passes

}  // namespace coreml_ep::cpu
