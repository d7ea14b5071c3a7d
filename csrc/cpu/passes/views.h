// Sees a value as a strided view of an earlier one, so that a kernel can read through the ops between them.
#pragma once

#include "cpu/steps/tensor/strided.h"

namespace coreml_ep::cpu {

struct TracedView {
  Value source;
  StridedCopy::View view;  // a unit or broadcast axis has the stride 0
};

// Looks back through transposes, slices, broadcasts and the reshapes that need no copy. `value` has elements.
TracedView trace_view(Value value);

}  // namespace coreml_ep::cpu
