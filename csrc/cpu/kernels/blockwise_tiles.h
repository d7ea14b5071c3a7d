// The register tiles of blockwise.h. A block's products are summed in registers, then scaled into the totals.
// A Rows type says how the left operand is stored, and adds one row of the panel's words to the sums.
#pragma once

#include "cpu/kernels/blockwise.h"
#include "cpu/kernels/finisher.h"
#include "cpu/kernels/lowp_tiles.h"

namespace coreml_ep::cpu {
namespace {

constexpr int64_t kFetchAhead = 4096;  // bytes; a weight is read once, and mostly from memory

// int8 rows against 4-bit weights. The low halves of a word's bytes are its even elements.
template <class Dot>
struct RoundedRows {
  // Both halves of the weights take registers.
  static constexpr int kRows = 4, kElementSize = 1, kPerWord = 8;

  static HWY_INLINE Vec as_floats(Words sum) { return hn::ConvertTo(kF, sum); }

  template <int kHeight, int kVectors>
  static HWY_INLINE void add(Words (&sums)[kHeight][kVectors], const std::byte* a, int64_t stride,
                             const std::byte* b) {
    unroll<2>([&](int half) COREML_EP_INLINE {
      decltype(Dot::left(sums[0][0])) weights[kVectors];
      unroll<kVectors>([&](int v) COREML_EP_INLINE {
        const Words word = load_words(b + v * kVectorBytes);
        weights[v] = Dot::left(hn::And(half ? hn::ShiftRight<4>(word) : word, hn::Set(kWords, 0x0f0f0f0f)));
      });
      unroll<kHeight>([&](int r) COREML_EP_INLINE {
        const auto x = Dot::right(broadcast_word(a + r * stride + 4 * half));
        unroll<kVectors>([&](int v) COREML_EP_INLINE { sums[r][v] = Dot::add(sums[r][v], weights[v], x); });
      });
    });
  }
};

template <class Rows, int kRows, int kVectors>
HWY_NOINLINE void blockwise_tile(const BlockwisePanel& p, int64_t row) {
  constexpr int64_t kRowBytes = kVectors * kVectorBytes;
  const BlockwiseFormat format = p.format;
  const int64_t stride = format.blocks * format.block_size * Rows::kElementSize;

  const std::byte *a = p.a + row * stride, *b = p.b;
  const auto next_row = [&]() COREML_EP_INLINE {
    unroll<(kRowBytes + 63) / 64>([&](int line) COREML_EP_INLINE {
      if (kRows == 1) __builtin_prefetch(b + kFetchAhead + 64 * line, 0, 3);
    });
    b += kRowBytes;
    return b - kRowBytes;
  };

  Vec totals[kRows][kVectors];
  for_tile<kRows, kVectors>([&](int r, int v) COREML_EP_INLINE { totals[r][v] = hn::Zero(kF); });
  for (int64_t block = 0; block < format.blocks; ++block) {
    asm("" : "+m"(totals));  // they stay in memory, or the compiler spills the sums instead
    const auto* scales = reinterpret_cast<const float*>(next_row());
    const auto* offsets = format.has_offsets ? reinterpret_cast<const float*>(next_row()) : nullptr;
    Words sums[kRows][kVectors];
    for_tile<kRows, kVectors>([&](int r, int v) COREML_EP_INLINE { sums[r][v] = hn::Zero(kWords); });
    const std::byte* const end = a + format.block_size * Rows::kElementSize;
    do {
      Rows::add(sums, a, stride, next_row());
    } while ((a += Rows::kPerWord * Rows::kElementSize) != end);
    unroll<kVectors>([&](int v) COREML_EP_INLINE {
      const Vec scale = load(scales + v * kLanes),
                offset = offsets ? load(offsets + v * kLanes) : splat(format.offset);
      unroll<kRows>([&](int r) COREML_EP_INLINE {
        const BlockTerms& terms = p.terms[(row + r) * format.blocks + block];
        const Vec sum = Rows::as_floats(sums[r][v]) * splat(terms.factor);
        totals[r][v] = hn::MulAdd(hn::NegMulAdd(offset, splat(terms.sum), sum), scale, totals[r][v]);
      });
    });
  }
  for (int v = 0; v < kVectors; ++v) {
    const Finisher finisher(p.finish, p.out, v * kLanes, v == kVectors - 1 ? p.columns - v * kLanes : kLanes);
    for (int r = 0; r < kRows; ++r) finisher.put(totals[r][v], (row + r) * p.stride);
  }
}

// The last rows go in tiles of two and one, which keeps the number of variants small.
template <class Rows>
void blockwise_panel(const BlockwisePanel& p) {
  with_vectors(p.columns, [&]<int kVectors>() {
    int64_t row = 0;
    for (; row + Rows::kRows <= p.rows; row += Rows::kRows)
      blockwise_tile<Rows, Rows::kRows, kVectors>(p, row);
    for (; row + 2 <= p.rows; row += 2) blockwise_tile<Rows, 2, kVectors>(p, row);
    if (row < p.rows) blockwise_tile<Rows, 1, kVectors>(p, row);
  });
}

}  // namespace
}  // namespace coreml_ep::cpu
