// One function decodes a block of each format. The comment above it lists the block's fields in order, with
// their sizes in bytes. A scale is an fp16, and a step is a small integer that multiplies it for one group.
#include "mil/ggml_formats.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "mil/ggml_codebooks.h"
#include "mil/types.h"

namespace coreml_ep::mil {
namespace {

using Block = const uint8_t* __restrict;

template <class T>
T load(const uint8_t* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

float half_at(const uint8_t* bytes) { return half_to_float(load<uint16_t>(bytes)); }

// Number `index` in a list of numbers of kBits bits, lowest bits first.
template <int kBits>
int field(const uint8_t* bytes, int64_t index) {
  return bytes[index * kBits / 8] >> (index * kBits % 8) & ((1 << kBits) - 1);
}

// 32 codes in 16 bytes: the low halves come first, and then the high ones.
template <class Level>
void split_nibbles(Block codes, float scale, float* out, const Level& level) {
  for (int i = 0; i < 16; ++i) {
    out[i] = scale * static_cast<float>(level(codes[i] & 15, i));
    out[16 + i] = scale * static_cast<float>(level(codes[i] >> 4, 16 + i));
  }
}

void fp32(Block block, float* out) { *out = load<float>(block); }
void fp16(Block block, float* out) { *out = half_at(block); }
void bf16(Block block, float* out) { *out = std::bit_cast<float>(uint32_t{load<uint16_t>(block)} << 16); }

// scale, codes (16)
void q2_0(Block block, float* out) {
  const float scale = half_at(block);
  for (int64_t byte = 0; byte < 16; ++byte) {
    for (int i = 0; i < 4; ++i) *out++ = scale * static_cast<float>(field<2>(block + 2 + byte, i) - 1);
  }
}

// scale, codes (16)
void q4_0(Block block, float* out) {
  split_nibbles(block + 2, half_at(block), out, [](int code, int) { return code - 8; });
}

// scale, fifth bits (4), codes (16)
void q5_0(Block block, float* out) {
  const auto fifth = load<uint32_t>(block + 2);
  split_nibbles(block + 6, half_at(block), out,
                [=](int code, int i) { return code + static_cast<int>(fifth >> i & 1) * 16 - 16; });
}

// scale, signed codes (32)
void q8_0(Block block, float* out) {
  const float scale = half_at(block);
  for (int i = 0; i < 32; ++i) out[i] = scale * static_cast<float>(static_cast<int8_t>(block[2 + i]));
}

// scale, scale of the offsets, 6-bit steps of both (12), fifth bits (32), codes (128)
void q5_k(Block block, float* out) {
  const float scale = half_at(block), offset_scale = half_at(block + 2);
  // The steps of four groups have a byte each, whose spare bits are the top of the other four's.
  const auto step_of = [=](int64_t group, int64_t list) {
    const int own = block[4 + 4 * list + group % 4];
    return static_cast<float>(group < 4 ? own & 63 : field<4>(block + 8 + group, list) | (own >> 6) << 4);
  };
  for (int64_t group = 0; group < 8; ++group) {
    const float step = scale * step_of(group, 0), offset = offset_scale * step_of(group, 1);
    const uint8_t *fifth = block + 16, *codes = block + 48 + group / 2 * 32;
    for (int i = 0; i < 32; ++i) {
      const int code = field<4>(codes + i, group % 2) | field<1>(fifth + i, group) << 4;
      *out++ = step * static_cast<float>(code) - offset;
    }
  }
}

// low 4 bits (128), high 2 bits (64), signed steps (16), scale
void q6_k(Block block, float* out) {
  const float scale = half_at(block + 208);
  for (int64_t group = 0; group < 16; ++group) {
    const float step = scale * static_cast<float>(static_cast<int8_t>(block[192 + group]));
    const int64_t half = group / 8, within = group % 8;
    const uint8_t *low = block + 64 * half + within % 4 * 16,
                  *high = block + 128 + 32 * half + within % 2 * 16;
    for (int i = 0; i < 16; ++i)
      *out++ = step *
               static_cast<float>((field<4>(low + i, within / 4) | field<2>(high + i, within / 2) << 4) - 32);
  }
}

int iq4_level(int code, int /*index*/) { return kIq4Levels[code]; }

// scale, codes (16)
void iq4_nl(Block block, float* out) { split_nibbles(block + 2, half_at(block), out, iq4_level); }

// scale, the steps' high 2 bits (2) and low 4 bits (4), codes (128)
void iq4_xs(Block block, float* out) {
  const float scale = half_at(block);
  for (int64_t group = 0; group < 8; ++group) {
    const int step = (field<4>(block + 4, group) | field<2>(block + 2, group) << 4) - 32;
    split_nibbles(block + 8 + 16 * group, scale * static_cast<float>(step), out + 32 * group, iq4_level);
  }
}

// The formats below hold 32 runs of 8 elements. A run has its magnitudes in a codebook, and a bit for each
// sign.
template <size_t kWidth, size_t kEntries>
constexpr auto magnitudes_of(const uint16_t (&codebook)[kEntries], const uint8_t* levels, int bits) {
  std::array<std::array<uint8_t, kWidth>, kEntries> entries{};
  for (size_t entry = 0; entry < kEntries; ++entry) {
    for (size_t i = 0; i < kWidth; ++i)
      entries[entry][i] = levels[codebook[entry] >> (i * bits) & ((1 << bits) - 1)];
  }
  return entries;
}

constexpr auto kIq2Xxs = magnitudes_of<8>(kIq2XxsCodebook, kIq2Levels, /*bits=*/2);
constexpr auto kIq2Xs = magnitudes_of<8>(kIq2XsCodebook, kIq2Levels, /*bits=*/2);
constexpr auto kIq2S = magnitudes_of<8>(kIq2SCodebook, kIq2Levels, /*bits=*/2);
constexpr auto kIq3Xxs = magnitudes_of<4>(kIq3XxsCodebook, kIq3Levels, /*bits=*/3);

template <size_t kWidth>
void put_signed(std::array<uint8_t, kWidth> magnitudes, uint32_t signs, float step, float* out) {
  for (size_t i = 0; i < kWidth; ++i) {
    const auto bits = std::bit_cast<uint32_t>(step * static_cast<float>(magnitudes[i]));
    out[i] = std::bit_cast<float>(bits ^ (signs >> i) << 31);
  }
}

// Only 7 signs are stored. The last makes the number of negative elements even.
uint32_t with_eighth_sign(uint32_t bits) { return (bits & 127) | (std::popcount(bits & 127) & 1) << 7; }

float odd_step(float scale, uint32_t code) { return scale * static_cast<float>(2 * code + 1); }

// scale, then for every 4 runs: entries (4), and a word of 7 signs for each and a step
void iq2_xxs(Block block, float* out) {
  const float scale = half_at(block) / 8;
  for (int64_t run = 0; run < 32; ++run) {
    const uint8_t* group = block + 2 + run / 4 * 8;
    const auto word = load<uint32_t>(group + 4);
    put_signed(kIq2Xxs[group[run % 4]], with_eighth_sign(word >> (run % 4 * 7)), odd_step(scale, word >> 28),
               out + 8 * run);
  }
}

// scale, a 9-bit entry and 7 signs for each run (64), a step for every 2 runs (8)
void iq2_xs(Block block, float* out) {
  const float scale = half_at(block) / 8;
  for (int64_t run = 0; run < 32; ++run) {
    const auto word = load<uint16_t>(block + 2 + 2 * run);
    put_signed(kIq2Xs[word % 512], with_eighth_sign(word / 512),
               odd_step(scale, field<4>(block + 66, run / 2)), out + 8 * run);
  }
}

// scale, the entries' low bytes (32), signs (32), the entries' high 2 bits (8), a step for every 2 runs (8)
void iq2_s(Block block, float* out) {
  const float scale = half_at(block) / 8;
  for (int64_t run = 0; run < 32; ++run) {
    put_signed(kIq2S[block[2 + run] | field<2>(block + 66, run) << 8], block[34 + run],
               odd_step(scale, field<4>(block + 74, run / 2)), out + 8 * run);
  }
}

// scale, 2 entries for each run (64), for every 4 runs a word of 7 signs for each and a step (32)
void iq3_xxs(Block block, float* out) {
  const float scale = half_at(block) / 4;
  for (int64_t run = 0; run < 32; ++run) {
    const auto word = load<uint32_t>(block + 66 + run / 4 * 4);
    const uint32_t signs = with_eighth_sign(word >> (run % 4 * 7));
    const float step = odd_step(scale, word >> 28);
    put_signed(kIq3Xxs[block[2 + 2 * run]], signs, step, out + 8 * run);
    put_signed(kIq3Xxs[block[3 + 2 * run]], signs >> 4, step, out + 8 * run + 4);
  }
}

template <auto kDecode, int64_t kElements, int64_t kBytes>
constexpr GgmlFormat format(int64_t id, std::string_view name) {
  return {id, name, kElements, kBytes, [](const uint8_t* blocks, int64_t count, float* out) {
            for (int64_t i = 0; i < count; ++i) kDecode(blocks + i * kBytes, out + i * kElements);
          }};
}

constexpr GgmlFormat kFormats[] = {
    format<fp32, 1, 4>(kGgmlFp32, "F32"),   format<fp16, 1, 2>(1, "F16"),
    format<q4_0, 32, 18>(2, "Q4_0"),        format<q5_0, 32, 22>(6, "Q5_0"),
    format<q8_0, 32, 34>(8, "Q8_0"),        format<q5_k, 256, 176>(13, "Q5_K"),
    format<q6_k, 256, 210>(14, "Q6_K"),     format<iq2_xxs, 256, 66>(16, "IQ2_XXS"),
    format<iq2_xs, 256, 74>(17, "IQ2_XS"),  format<iq3_xxs, 256, 98>(18, "IQ3_XXS"),
    format<iq4_nl, 32, 18>(20, "IQ4_NL"),   format<iq2_s, 256, 82>(22, "IQ2_S"),
    format<iq4_xs, 256, 136>(23, "IQ4_XS"), format<bf16, 1, 2>(30, "BF16"),
    format<q2_0, 64, 18>(42, "Q2_0"),
};

}  // namespace

const GgmlFormat* find_ggml_format(int64_t id) {
  const auto* found = std::ranges::find(kFormats, id, &GgmlFormat::id);
  return found == std::end(kFormats) ? nullptr : found;
}

}  // namespace coreml_ep::mil
