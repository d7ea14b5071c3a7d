// Loops that are unrolled for certain, so that arrays of vectors indexed by them stay in registers.
#pragma once

#include "cpu/kernels/simd.h"

#define COREML_EP_INLINE __attribute__((always_inline))

namespace coreml_ep::cpu {
namespace {

constexpr int kRegisters = kIsa == Isa::avx512 || HWY_ARCH_ARM_A64 ? 32 : 16;

// Calls body(0) to body(kCount - 1). Mark the body COREML_EP_INLINE.
template <int kCount, class Body>
HWY_INLINE void unroll(const Body& body) {
#pragma GCC unroll 32
  for (int i = 0; i < kCount; ++i) body(i);
}

// NaN passes through.
HWY_INLINE HWY_MAYBE_UNUSED Vec clamp(Vec v, Vec low, Vec high) {
#if HWY_ARCH_X86
  return hn::Min(high, hn::Max(low, v));  // these instructions give their second operand for NaN
#else
  return hn::IfThenElse(hn::Lt(v, low), low, hn::IfThenElse(hn::Gt(v, high), high, v));
#endif
}

}  // namespace
}  // namespace coreml_ep::cpu
