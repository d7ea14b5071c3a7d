// Loads and stores between 8-bit elements in memory and the 32-bit lanes that match a vector of floats.
#pragma once

#include "cpu/kernels/unroll.h"

namespace coreml_ep::cpu {
namespace {

constexpr hn::RebindToSigned<Floats> kWords;
using Words = hn::Vec<decltype(kWords)>;

HWY_INLINE HWY_MAYBE_UNUSED Words load_words(const void* from, int64_t count = kLanes) {
  return hn::BitCast(kWords, load(static_cast<const float*>(from), count));
}
HWY_INLINE HWY_MAYBE_UNUSED void store_words(Words v, void* to, int64_t count = kLanes) {
  store(hn::BitCast(kF, v), static_cast<float*>(to), count);
}

template <class Byte>
HWY_INLINE Words load_bytes(const void* from, int64_t count = kLanes) {
  constexpr hn::Rebind<Byte, Floats> kBytes;
  const auto* bytes = static_cast<const Byte*>(from);
  return hn::PromoteTo(kWords, count >= kLanes ? hn::LoadU(kBytes, bytes) : hn::LoadN(kBytes, bytes, count));
}

// The low byte of each lane.
HWY_INLINE HWY_MAYBE_UNUSED void store_bytes(Words v, void* to, int64_t count = kLanes) {
  constexpr hn::Rebind<uint8_t, Floats> kBytes;
  const auto truncated = hn::TruncateTo(kBytes, hn::BitCast(hn::RebindToUnsigned<Floats>(), v));
  auto* bytes = static_cast<uint8_t*>(to);
  count >= kLanes ? hn::StoreU(truncated, kBytes, bytes) : hn::StoreN(truncated, kBytes, bytes, count);
}

// Rounds ties to even and adds the zero point, for store_bytes. The bounds are those before the addition.
// Adding 1.5 * 2^23 leaves the rounded integer in the low bits.
HWY_INLINE HWY_MAYBE_UNUSED Words to_steps(Vec x, Vec low, Vec high, Words zero_point) {
  return hn::BitCast(kWords, hn::Min(hn::Max(x, low), high) + splat(0x1.8p23F)) + zero_point;
}

}  // namespace
}  // namespace coreml_ep::cpu
