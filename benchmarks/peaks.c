// Loops that do nothing but multiply-add, and nothing but read memory, with the widest vectors of this CPU.
#include <stddef.h>

#if defined(__AVX512F__)
typedef float Vector __attribute__((vector_size(64)));
#elif defined(__AVX__)
typedef float Vector __attribute__((vector_size(32)));
#else
typedef float Vector __attribute__((vector_size(16)));
#endif

// Enough independent sums to fill every pipeline, and few enough to stay in registers.
#if defined(__aarch64__)
enum { kSums = 24 };
#else
enum { kSums = 12 };
#endif

static volatile float sink, factor = 0.5F;

// Returns the number of floating-point operations.
double multiply_add(long rounds) {
  Vector sums[kSums];
  const Vector scale = (Vector){0} + factor;
  for (int i = 0; i < kSums; ++i) sums[i] = scale * (float)i;
  for (long round = 0; round < rounds; ++round) {
#pragma GCC unroll 24
    for (int i = 0; i < kSums; ++i) sums[i] = sums[i] * scale + scale;
  }
  for (int i = 1; i < kSums; ++i) sums[0] += sums[i];
  for (size_t lane = 0; lane < sizeof(Vector) / sizeof(float); ++lane) sink = sums[0][lane];
  return 2.0 * (double)rounds * kSums * (double)sizeof(Vector) / sizeof(float);
}

// Reads four streams at once. `data` is aligned to a vector. Returns the number of bytes.
double read_memory(const Vector* data, size_t bytes) {
  const size_t quarter = bytes / sizeof(Vector) / 4;
  Vector sum = {0};
  for (size_t i = 0; i < quarter; ++i) {
    sum += (data[i] + data[quarter + i]) + (data[2 * quarter + i] + data[3 * quarter + i]);
  }
  for (size_t lane = 0; lane < sizeof(Vector) / sizeof(float); ++lane) sink = sum[lane];
  return (double)bytes;
}
