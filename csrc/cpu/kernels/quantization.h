// Vector loops between floats and 8-bit integers, and over the integers themselves.
#pragma once

#include <cstdint>

namespace coreml_ep::cpu {

// A real number is scale * (integer - zero_point).
struct Affine {
  float scale = 1;
  int32_t zero_point = 0;
  bool is_signed = false;
  friend bool operator==(const Affine&, const Affine&) = default;
};

struct Interval {
  float low, high;
};

struct QuantizationKernels {
  void (*quantize)(const Affine& how, const float* x, uint8_t* out, int64_t count);
  void (*dequantize)(const Affine& how, const uint8_t* x, float* out, int64_t count);
  Interval (*range)(const float* x, int64_t count);  // includes 0
  // out[i] is the greatest x[offsets[j] + i].
  void (*maximum)(bool is_signed, const uint8_t* x, const int64_t* offsets, int64_t taps, uint8_t* out,
                  int64_t count);
  int32_t (*sum)(bool is_signed, const uint8_t* x, int64_t count);
  void (*look_up)(const uint8_t* table, const uint8_t* x, uint8_t* out, int64_t count);  // of 256 entries
};

}  // namespace coreml_ep::cpu
