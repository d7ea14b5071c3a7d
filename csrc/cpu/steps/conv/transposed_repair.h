// A transposed convolution runs as a plain one whose filters and input are filled up with zeros. Such a zero
// times an infinity or a NaN spoils an output that should not have met it, so each NaN is computed again.
#pragma once

#include "cpu/step.h"
#include "mil/ops/elementwise.h"

namespace coreml_ep::cpu {

// `y` and `x` have their channels last. The other operands and the parameters are those of conv_transpose.
inline constexpr mil::Def<Value(Value y, Value x, Value weight, Value bias, Ints strides, Ints pad,
                                Ints dilations, int64_t groups)>
    repair_transposed{"repair_transposed",
                      "y x weight bias? strides pad dilations groups",
                      {mil::Domain::floats, mil::same_type}};

}  // namespace coreml_ep::cpu
