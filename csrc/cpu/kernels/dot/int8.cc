// Products with the instruction that sums four 8-bit products: AVX-512 VNNI, or Arm's dot product.
#include "cpu/kernels/blockwise_tiles.h"

namespace coreml_ep::cpu {
namespace {

struct NativeDot : WholeWords {
  // x is uint8 on x86 and int8 on Arm, and y is int8.
  static HWY_INLINE Words add(Words sum, Words x, Words y) {
#if HWY_ARCH_X86
    // With the intrinsic, GCC 12 copies each sum to another register and back.
    asm("vpdpbusd %2, %1, %0" : "+v"(sum.raw) : "v"(x.raw), "v"(y.raw));
    return sum;
#else
    return Words(vdotq_s32(sum.raw, vreinterpretq_s8_s32(x.raw), vreinterpretq_s8_s32(y.raw)));
#endif
  }
};

}  // namespace

const Multiplier& dot_multiplier() {
  static constexpr Multiplier kMultiplier{sum_panel<NativeDot>, NativeDot::kRows, !HWY_ARCH_X86};
  return kMultiplier;
}

void dot_blockwise(const BlockwisePanel& product) { blockwise_panel<RoundedRows<NativeDot>>(product); }

}  // namespace coreml_ep::cpu
