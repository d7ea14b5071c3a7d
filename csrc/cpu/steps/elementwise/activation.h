// Which unary ops the vector kernels can apply, alone or inside another kernel.
#pragma once

#include "cpu/kernels/elementwise.h"
#include "cpu/step.h"

namespace coreml_ep::cpu {

std::optional<Activation> activation_of(const Op& op);

}  // namespace coreml_ep::cpu
