// The register tiles of lowp.h, for any instruction that adds a word's products to a 32-bit lane.
// A Dot has kRows, left(Words), right(Words) and add(sum, left, right). The left operand is read in place.
#pragma once

#include "cpu/kernels/bytes.h"
#include "cpu/kernels/lowp.h"

namespace coreml_ep::cpu {
namespace {

constexpr int kPanelVectors = kRegisters / 8;
constexpr int64_t kPanel = kPanelVectors * kLanes, kVectorBytes = 4 * kLanes;

// For instructions that take both operands as they lie in memory.
struct WholeWords {
  static constexpr int kRows = 6;  // the sums, a row of the panel and a broadcast fill the registers
  static HWY_INLINE Words left(Words word) { return word; }
  static HWY_INLINE Words right(Words word) { return word; }
};

HWY_INLINE HWY_MAYBE_UNUSED Words broadcast_word(const std::byte* from) {
  int32_t word = 0;
  hwy::CopyBytes<4>(from, &word);
  return hn::Set(kWords, word);
}

// Calls body.template operator()<count>() for a count from 1 to kMost.
template <int kMost, class Body>
HWY_INLINE void with_count(int64_t count, const Body& body) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_count<kMost - 1>(count, body);
  }
  body.template operator()<kMost>();
}

template <class Body>
HWY_INLINE void with_vectors(int64_t columns, const Body& body) {
  with_count<kPanelVectors>((columns + kLanes - 1) / kLanes, body);
}

template <int kRows, int kVectors, class Body>
HWY_INLINE void for_tile(const Body& body) {
  unroll<kRows>([&](int r)
                    COREML_EP_INLINE { unroll<kVectors>([&](int v) COREML_EP_INLINE { body(r, v); }); });
}

// The `Quick` dot takes the words that PanelSums::order lists as small.
template <class Dot, class Quick, int kRows, int kVectors>
HWY_NOINLINE void sum_tile(PanelSums& p, int64_t row) {
  constexpr int64_t kRowBytes = kVectors * kVectorBytes;
  Words sums[kRows][kVectors];
  const std::byte* rows[kRows];
  unroll<kRows>([&](int r) COREML_EP_INLINE { rows[r] = p.a + p.row_offsets[row + r]; });
  for_tile<kRows, kVectors>([&](int r, int v) COREML_EP_INLINE { sums[r][v] = hn::Zero(kWords); });
  const std::byte *b = p.b, *upcoming = p.upcoming;
  const int64_t step = p.upcoming_step;
  const auto add_word = [&]<class How>(How, int64_t k, const std::byte* from) COREML_EP_INLINE {
    __builtin_prefetch(upcoming, 0, 2);
    upcoming += step;
    decltype(How::right(sums[0][0])) weights[kVectors];
    unroll<kVectors>([&](int v)
                         COREML_EP_INLINE { weights[v] = How::right(load_words(from + v * kVectorBytes)); });
    unroll<kRows>([&](int r) COREML_EP_INLINE {
      const auto x = How::left(broadcast_word(rows[r] + k));
      unroll<kVectors>([&](int v) COREML_EP_INLINE { sums[r][v] = How::add(sums[r][v], x, weights[v]); });
    });
  };
  int64_t tap = 0;
  do {
    int64_t k = p.tap_offsets[tap];
    if constexpr (hwy::IsSame<Dot, Quick>()) {
      const int64_t end = k + 4 * p.words;
      do {
        add_word(Dot(), k, b);
        b += kRowBytes;
      } while ((k += 4) != end);
    } else {
      const int32_t *word = p.order + tap * (p.words + 1), *end = word + p.words, *large = word + *end;
      for (; word != large; ++word) add_word(Quick(), k + 4 * int64_t{*word}, b + *word * kRowBytes);
      for (; word != end; ++word) add_word(Dot(), k + 4 * int64_t{*word}, b + *word * kRowBytes);
      b += p.words * kRowBytes;
    }
  } while (++tap != p.taps);
  p.upcoming = upcoming;
  auto* out = static_cast<int32_t*>(p.sums) + row * kPanel;
  for_tile<kRows, kVectors>(
      [&](int r, int v) COREML_EP_INLINE { hn::Store(sums[r][v], kWords, out + r * kPanel + v * kLanes); });
}

template <class Dot, class Quick = Dot>
void sum_panel(PanelSums& p) {
  with_vectors(p.columns, [&]<int kVectors>() {
    // A thin panel needs more rows to hide the instruction's latency.
    constexpr int kMost = 2 * kVectors <= kPanelVectors ? 8 : Dot::kRows;
    for (int64_t row = 0; row < p.rows; row += kMost) {
      with_count<kMost>(p.rows - row, [&]<int kRows>() { sum_tile<Dot, Quick, kRows, kVectors>(p, row); });
    }
  });
}

}  // namespace
}  // namespace coreml_ep::cpu
