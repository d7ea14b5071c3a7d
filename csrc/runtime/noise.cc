#include "runtime/noise.h"

#include <unistd.h>

#include <cmath>
#include <random>

namespace coreml_ep::runtime {
namespace {

// SplitMix64.
uint64_t next(uint64_t& state) {
  uint64_t bits = state += 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

// In [0, 1), from the low 24 bits.
float unit(uint64_t bits) { return static_cast<float>(static_cast<int32_t>(bits & 0xffffff)) * 0x1p-24F; }

// Marsaglia's polar method, which needs no sine.
void draw_normal(uint64_t state, std::span<float> out) {
  for (size_t i = 0; i < out.size();) {
    const uint64_t bits = next(state);
    const float x = 2 * unit(bits) - 1, y = 2 * unit(bits >> 32) - 1;
    const float square = x * x + y * y;
    if (square >= 1 || square == 0) continue;
    const float scale = std::sqrt(-2 * std::log(square) / square);
    out[i++] = x * scale;
    if (i < out.size()) out[i++] = y * scale;
  }
}

}  // namespace

NoiseSource::NoiseSource() {
  std::random_device device;
  entropy_ = uint64_t{device()} << 32 | device();
}

void NoiseSource::draw(const mil::Noise& noise, uint64_t run, size_t port, std::span<float> out) const {
  // Forked workers inherit the entropy, and must not all draw the same numbers.
  const uint64_t stream =
      noise.seed ? mil::mix(0, *noise.seed) : mil::mix(mil::mix(entropy_, getpid()), port);
  uint64_t state = mil::mix(stream, run);
  if (noise.kind == mil::Noise::Kind::normal) return draw_normal(state, out);
  for (float& element : out) element = unit(next(state));
}

}  // namespace coreml_ep::runtime
