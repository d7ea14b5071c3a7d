// The arithmetic of each elementwise op, as a loop over one block of elements.
#pragma once

#include "cpu/kernels/elementwise.h"
#include "cpu/kernels/quantization.h"
#include "cpu/step.h"

namespace coreml_ep::cpu {

struct Operand {
  const void* data;
  int64_t step;  // 1, or 0 for one repeated element
};

struct ElementLoop {
  // The output may be the memory of an operand whose elements have the same size.
  void (*run)(const ElementLoop& loop, const Operand* in, void* out, int64_t count) = nullptr;
  bool takes_repeated = false;  // operands may have a step of 0
  int cost = 1;                 // per element, in float additions
  Activation activation;
  Arithmetic arithmetic = Arithmetic::add;
  Affine affine;
};

ElementLoop loop_of(const Op& op);

}  // namespace coreml_ep::cpu
