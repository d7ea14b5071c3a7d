// Products with AVX-512's instruction that adds two products of bf16 to a float.
#include "cpu/kernels/lowp_tiles.h"

namespace coreml_ep::cpu {
namespace {

// Highway uses these instructions only in targets that ask for many more.
struct PairDot : WholeWords {
  static HWY_INLINE Words add(Words sum, Words x, Words y) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(x.raw), "v"(y.raw));
    return sum;
  }
};

void convert(const float* from, std::byte* to, int64_t count) {
  constexpr hn::Rebind<uint16_t, Floats> kHalves;
  for_vectors(count, [&](int64_t i, int64_t n) COREML_EP_INLINE {
    hn::Vec<decltype(kHalves)> halves;
    asm("vcvtneps2bf16 %1, %0" : "=v"(halves.raw) : "v"(load(from + i, n).raw));
    auto* out = reinterpret_cast<uint16_t*>(to) + i;
    n >= kLanes ? hn::StoreU(halves, kHalves, out) : hn::StoreN(halves, kHalves, out, n);
  });
}

}  // namespace

const BFloat16Kernels& bfloat16_kernels() {
  static constexpr BFloat16Kernels kTable{{sum_panel<PairDot>, PairDot::kRows, true}, convert};
  return kTable;
}

}  // namespace coreml_ep::cpu
