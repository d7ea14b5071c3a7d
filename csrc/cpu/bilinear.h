// Algorithms that convolve a short run with few multiplications, by evaluating polynomials at chosen points:
//   result = output · ((filter · weights) ⊙ (input · data))
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace coreml_ep::cpu {

struct Bilinear {
  int64_t taps, outputs, inputs, products;
  std::vector<float> filter;  // [products, taps]
  std::vector<float> input;   // [products, inputs]
  std::vector<float> output;  // [outputs, products]
};

inline constexpr int64_t kMaxBilinearTaps = 16;

// The algorithms for 2 to kMaxBilinearTaps taps, shortest first. For 3 taps the first two give 2 and 4
// outputs from the points of kernels/winograd.h.
std::span<const Bilinear> bilinear_algorithms(int64_t taps);

}  // namespace coreml_ep::cpu
