#include "cpu/kernels/blockwise_tiles.h"
#include "cpu/kernels/plain_dots.h"

namespace coreml_ep::cpu {
namespace {

// The low bits of each lane, as floats.
template <int kBits>
HWY_INLINE Vec lowest(Words word) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  // The permutation reads just four bits of each index.
  if constexpr (kBits == 4) return Vec{_mm512_maskz_permutexvar_ps(0xffff, word.raw, hn::Iota(kF, 0).raw)};
#endif
  return hn::ConvertTo(kF, hn::And(word, hn::Set(kWords, (1 << kBits) - 1)));
}

template <int kBits>
struct FloatRows {
  static constexpr int kRows = 4, kElementSize = sizeof(float), kPerWord = 32 / kBits;

  static HWY_INLINE Vec as_floats(Words sum) { return hn::BitCast(kF, sum); }

  template <int kHeight, int kVectors>
  static HWY_INLINE void add(Words (&sums)[kHeight][kVectors], const std::byte* a, int64_t stride,
                             const std::byte* b) {
    Words words[kVectors];
    unroll<kVectors>([&](int v) COREML_EP_INLINE { words[v] = load_words(b + v * kVectorBytes); });
    unroll<kPerWord>([&](int i) COREML_EP_INLINE {
      Vec weights[kVectors];
      unroll<kVectors>([&](int v) COREML_EP_INLINE {
        weights[v] = lowest<kBits>(words[v]);
        words[v] = hn::ShiftRight<kBits>(words[v]);
      });
      for_tile<kHeight, kVectors>([&](int r, int v) COREML_EP_INLINE {
        const Vec x = splat(reinterpret_cast<const float*>(a + r * stride)[i]);
        sums[r][v] = hn::BitCast(kWords, hn::MulAdd(x, weights[v], as_floats(sums[r][v])));
      });
    });
  }
};

void multiply_floats(const BlockwisePanel& p) {
  p.format.bits == 4 ? blockwise_panel<FloatRows<4>>(p) : blockwise_panel<FloatRows<8>>(p);
}

void sum(const float* x, int64_t blocks, int64_t block_size, BlockTerms* terms) {
  for (int64_t block = 0; block < blocks; ++block, x += block_size) {
    Vec total = hn::Zero(kF);
    for_vectors(block_size, [&](int64_t i, int64_t n) COREML_EP_INLINE { total += load(x + i, n); });
    terms[block] = {1, hn::ReduceSum(kF, total)};
  }
}

// The greatest magnitude in a block becomes 127.
void round(const float* x, int64_t blocks, int64_t block_size, BlockTerms* terms, std::byte* out) {
  for (int64_t block = 0; block < blocks; ++block, x += block_size) {
    Vec most = hn::Zero(kF), total = hn::Zero(kF);
    for_vectors(block_size, [&](int64_t i, int64_t n)
                                COREML_EP_INLINE { most = hn::Max(most, hn::Abs(load(x + i, n))); });
    const float largest = hn::ReduceMax(kF, most);
    const Vec inverse = splat(largest > 0 ? 127 / largest : 0);
    for_vectors(block_size, [&](int64_t i, int64_t n) COREML_EP_INLINE {
      const Vec steps = hn::Round(load(x + i, n) * inverse);
      total += steps;
      store_bytes(hn::ConvertTo(kWords, steps), out + block * block_size + i, n);
    });
    terms[block] = {largest / 127, hn::ReduceSum(kF, total) * (largest / 127)};
  }
  constexpr hn::ScalableTag<uint8_t> kBytes;
  const auto order = hn::Dup128VecFromValues(kBytes, 0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15);
  for_vectors(blocks * block_size / 4, [&](int64_t i, int64_t n) COREML_EP_INLINE {
    const auto bytes = hn::BitCast(kBytes, load_words(out + 4 * i, n));
    store_words(hn::BitCast(kWords, hn::TableLookupBytes(bytes, order)), out + 4 * i, n);
  });
}

template <int kBits>
void decode_rows(const BlockwiseFormat& format, const float* b, int64_t width, int64_t first, int64_t depth,
                 float* out) {
  constexpr int kPerWord = 32 / kBits;
  const int64_t heading = format.has_offsets ? 2 : 1, words = format.block_size / kPerWord;
  const float* scales = b + first / format.block_size * (heading + words) * width;
  int64_t word = first % format.block_size / kPerWord;
  for (int64_t k = 0; k < depth; k += kPerWord, out += kPerWord * width) {
    for (int64_t n = 0; n < width; n += kLanes) {
      const Vec scale = load(scales + n),
                offset = format.has_offsets ? load(scales + width + n) : splat(format.offset);
      Words elements = load_words(scales + (heading + word) * width + n);
      unroll<kPerWord>([&](int i) COREML_EP_INLINE {
        store((lowest<kBits>(elements) - offset) * scale, out + i * width + n);
        elements = hn::ShiftRight<kBits>(elements);
      });
    }
    if (++word < words) continue;
    word = 0;
    scales += (heading + words) * width;
  }
}

void decode(const BlockwiseFormat& format, const std::byte* b, int64_t columns, int64_t first, int64_t depth,
            float* out) {
  const auto rows = format.bits == 4 ? decode_rows<4> : decode_rows<8>;
  rows(format, reinterpret_cast<const float*>(b), (columns + kLanes - 1) / kLanes * kLanes, first, depth,
       out);
}

}  // namespace

template <>
const BlockwiseKernels& table_for<BlockwiseKernels, kIsa>() {
  static constexpr BlockwiseKernels kTable{sum, round, multiply_floats,
                                           blockwise_panel<RoundedRows<SmallDot>>, decode};
  return kTable;
}

}  // namespace coreml_ep::cpu
