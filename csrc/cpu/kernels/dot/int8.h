// The kernels that need Features::int8_dot.
#pragma once

#include "cpu/kernels/blockwise.h"
#include "cpu/kernels/lowp.h"
#include "cpu/machine/isa.h"

namespace coreml_ep::cpu {

struct DotKernels {
  Multiplier multiplier;
  void (*multiply_rounded)(const BlockwisePanel& product);
};

const DotKernels& dot_kernels();

}  // namespace coreml_ep::cpu
