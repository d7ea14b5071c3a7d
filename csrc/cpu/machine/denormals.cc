#include "cpu/machine/denormals.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace coreml_ep::cpu {
namespace {

#if defined(__x86_64__)
constexpr uint64_t kFlush = 0x8040;  // MXCSR: results and operands
uint64_t mode() { return _mm_getcsr(); }
void set_mode(uint64_t bits) { _mm_setcsr(static_cast<unsigned>(bits)); }
#else
constexpr uint64_t kFlush = 1 << 24;  // FPCR.FZ
uint64_t mode() {
  uint64_t bits = 0;
  asm volatile("mrs %0, fpcr" : "=r"(bits));
  return bits;
}
void set_mode(uint64_t bits) { asm volatile("msr fpcr, %0" : : "r"(bits)); }
#endif

}  // namespace

DenormalScope::DenormalScope(Denormals wanted) : saved_(mode()) {
  const uint64_t bits = wanted == Denormals::flush ? saved_ | kFlush : saved_ & ~kFlush;
  changed_ = bits != saved_;
  if (changed_) set_mode(bits);
}

DenormalScope::~DenormalScope() {
  if (changed_) set_mode(saved_);
}

}  // namespace coreml_ep::cpu
