// Sums of four products of uint8 and int8, for processors that have no instruction for them.
#pragma once

#include "cpu/kernels/lowp_tiles.h"

namespace coreml_ep::cpu {
namespace {

constexpr hn::ScalableTag<int16_t> kHalves;
using Halves = hn::Vec<decltype(kHalves)>;

// Widens even and odd bytes to 16 bits, where no product saturates.
struct ExactDot {
  static constexpr int kRows = 4;
  struct Split {
    Halves even, odd;
  };
  static HWY_INLINE Split left(Words word) {
    const auto pairs = hn::BitCast(hn::RebindToUnsigned<decltype(kHalves)>(), word);
    return {hn::And(hn::BitCast(kHalves, word), hn::Set(kHalves, 255)),
            hn::BitCast(kHalves, hn::ShiftRight<8>(pairs))};
  }
  static HWY_INLINE Split right(Words word) {
    const Halves pairs = hn::BitCast(kHalves, word);
    return {hn::ShiftRight<8>(hn::ShiftLeft<8>(pairs)), hn::ShiftRight<8>(pairs)};
  }
  static HWY_INLINE Words add(Words sum, const Split& x, const Split& y) {
    sum += hn::WidenMulPairwiseAdd(kWords, x.even, y.even);
#if HWY_ARCH_X86
    asm("" : "+v"(sum.raw));  // or GCC holds both products at once, and spills a sum for it
#endif
    return sum + hn::WidenMulPairwiseAdd(kWords, x.odd, y.odd);
  }
};

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_SSSE3
// Adds pairs of products in 16 bits, so one operand must be small enough that they do not saturate.
struct SmallDot : WholeWords {
  static HWY_INLINE Words add(Words sum, Words x, Words y) {
    const Halves pairs = hn::SatWidenMulPairwiseAdd(kHalves, hn::BitCast(hn::ScalableTag<uint8_t>(), x),
                                                    hn::BitCast(hn::ScalableTag<int8_t>(), y));
    return sum + hn::WidenMulPairwiseAdd(kWords, pairs, hn::Set(kHalves, 1));
  }
};
#else
using SmallDot = ExactDot;
#endif

}  // namespace
}  // namespace coreml_ep::cpu
