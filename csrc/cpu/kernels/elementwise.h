// Vector loops over runs of floats. An output may be the same memory as an input.
#pragma once

#include <cstdint>

namespace coreml_ep::cpu {

// A function of one float, with the parameters of the MIL op of the same name.
struct Activation {
  enum class Kind : uint8_t {
    none,
    relu,
    clip,
    leaky_relu,
    elu,
    sigmoid,
    sigmoid_hard,
    hard_swish,
    silu,
    gelu,
    gelu_tanh,
    tanh,
    softplus,
    abs,
    sign,
    ceil,
    floor,
    round,
    sqrt,
    rsqrt,
    exp,
    log,
    erf,
    sin,
    cos,
    atan,
    tan,
    asin,
    acos,
    sinh,
    cosh,
    atanh,
  };
  Kind kind = Kind::none;
  float alpha = 0, beta = 0;
};

enum class Arithmetic : uint8_t { add, sub, mul, div, maximum, minimum };

struct ElementwiseKernels {
  void (*activate)(const Activation& activation, const float* x, float* out, int64_t count);
  // A step is 1, or 0 for an operand that repeats one value.
  void (*combine)(Arithmetic op, const float* x, int64_t x_step, const float* y, int64_t y_step, float* out,
                  int64_t count);
  // x * y + z, rounded twice as the two ops are. Each operand has a step, as above.
  void (*multiply_then_add)(const float* const* operands, const int64_t* steps, float* out, int64_t count);
  // Moves bits, so it serves any type of 4 bytes. The steps are those of the three operands.
  void (*choose)(const uint8_t* condition, const float* yes, const float* no, const int64_t* steps,
                 float* out, int64_t count);
  void (*from_half)(const uint16_t* x, float* out, int64_t count);
  void (*to_half)(const float* x, uint16_t* out, int64_t count);
};

}  // namespace coreml_ep::cpu
