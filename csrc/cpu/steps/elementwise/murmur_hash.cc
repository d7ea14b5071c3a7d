// The step for Austin Appleby's MurmurHash3, in its x86 32-bit form, on keys of one or two words.
#include "mil/ops/murmur_hash.h"

#include <bit>
#include <cstring>

#include "cpu/step.h"

namespace coreml_ep::cpu {
namespace {

template <int kWords>
uint32_t hash_of(const std::byte* key, uint32_t seed) {
  uint32_t words[kWords];
  std::memcpy(words, key, sizeof words);
  uint32_t hash = seed;
  for (const uint32_t word : words)
    hash = std::rotl(hash ^ (std::rotl(word * 0xcc9e2d51U, 15) * 0x1b873593U), 13) * 5 + 0xe6546b64U;
  hash ^= sizeof words;
  hash = (hash ^ (hash >> 16)) * 0x85ebca6bU;
  hash = (hash ^ (hash >> 13)) * 0xc2b2ae35U;
  return hash ^ (hash >> 16);
}

template <int kWords>
Step hash_words(int64_t count, uint32_t seed) {
  return {[=](const Call& call) {
    call.threads.for_ranges(count, /*item_cost=*/16, [&](int64_t begin, int64_t end) {
      const auto* keys = call.in<std::byte>(0);
      auto* hashes = call.out<uint32_t>();
      for (int64_t i = begin; i < end; ++i) hashes[i] = hash_of<kWords>(keys + i * 4 * kWords, seed);
    });
  }};
}

Step murmur_hash(const Op& op) {
  const auto seed = static_cast<uint32_t>(op.integer("seed"));
  return mil::bits_of(op[0].dtype()) == 32 ? hash_words<1>(op[0].count(), seed)
                                           : hash_words<2>(op[0].count(), seed);
}

const Steps kSteps{{&mil::murmur_hash, murmur_hash}};

}  // namespace
}  // namespace coreml_ep::cpu
