#include "cpu/winograd_weights.h"

#include <complex>
#include <numbers>

#include "cpu/isa.h"
#include "cpu/kernels/gemm.h"
#include "cpu/kernels/winograd.h"
#include "cpu/narrow.h"

namespace coreml_ep::cpu {
namespace {

// [planes, taps]: the powers of each point, over the product of its distances from the other finite ones.
std::vector<double> line_matrix(int inputs, int64_t taps) {
  std::vector<double> matrix;
  const auto add_row = [&](const auto& entry) {
    for (int64_t tap = 0; tap < taps; ++tap) matrix.push_back(entry(static_cast<double>(tap)));
  };
  const int order = inputs - 2;
  const std::vector<double> reals =
      inputs == 6 ? std::vector<double>{0, kNearPoint, -kNearPoint, kFarPoint, -kFarPoint}
                  : std::vector<double>{0, 1, -1};
  for (const double point : reals) {
    double distances = point == 0 ? -1 : order;
    if (inputs == 6) {
      distances = 1;
      for (const double other : reals) distances *= other == point ? 1 : point - other;
    }
    add_row([&](double tap) { return std::pow(point, tap) / distances; });
  }
  // (a + bi)(c + di) takes three products, with a, a + b and b - a. The conjugate point doubles each.
  for (int k = 1; inputs > 6 && k < order / 2; ++k) {
    const auto value = [&](double tap) {
      return std::polar(2.0 / order, 2 * std::numbers::pi * k * tap / order);
    };
    add_row([&](double tap) { return value(tap).real(); });
    add_row([&](double tap) { return -value(tap).real() - value(tap).imag(); });
    add_row([&](double tap) { return value(tap).imag() - value(tap).real(); });
  }
  add_row([&](double tap) { return tap + 1 == static_cast<double>(taps) ? 1 : 0; });
  return matrix;
}

std::vector<float> filter_matrix(int inputs, int64_t taps, bool square) {
  const std::vector<double> line = line_matrix(inputs, taps);
  if (!square) return {line.begin(), line.end()};
  std::vector<float> matrix;
  for (int64_t plane = 0; plane < int64_t{inputs} * inputs; ++plane) {
    for (int64_t tap = 0; tap < taps * taps; ++tap) {
      matrix.push_back(static_cast<float>(line[plane / inputs * taps + tap / taps] *
                                          line[plane % inputs * taps + tap % taps]));
    }
  }
  return matrix;
}

// The transform is linear, so it applies to whole packed panels, which have one part for each tap.
PackedWeight transform(const float* raw, int64_t n, int64_t k, int64_t taps, const std::vector<float>& matrix,
                       int64_t fold) {
  const int64_t planes = std::ssize(matrix) / taps, size = packed_size(k, n), width = panel_width();
  const auto result = allocate_weight(planes * size), panel = allocate_weight(packed_size(taps * k, width));
  PanelProduct p{.rows = planes,
                 .a = matrix.data(),
                 .a_stride = taps,
                 .taps = 1,
                 .depth = taps,
                 .c_stride = size,
                 .finish = Epilogue().in_registers()};
  for (int64_t first = 0; first < n; first += width) {
    const int64_t columns = std::min(width, n - first);
    pack_filters(raw + first * taps * k, taps, taps * k, columns, panel.get());
    p.b_stride = packed_size(k, columns);
    for (int64_t i = 0; i < p.b_stride; i += width) {
      p.columns = std::min(width, p.b_stride - i);
      p.b = panel.get() + i;
      p.c = result.get() + first * k + i;
      kernels<GemmKernels>().multiply(p);
    }
  }
  for (int64_t plane = 0; plane < planes; ++plane) fold_packed(result.get() + plane * size, k, n, fold);
  return result;
}

}  // namespace

PackedWeight transformed_weight(Value weight, int inputs, bool square, int64_t fold) {
  const int64_t n = weight.dim(0), k = weight.dim(1), key[] = {inputs, square, fold, n, k};
  return weight.constant()->form<float>(mil::hash_bytes(key, sizeof(key)), [&] {
    return transform(reinterpret_cast<const float*>(weight.constant()->bytes().get()), n, k,
                     weight.count() / n / k, filter_matrix(inputs, weight.dim(-1), square), fold);
  });
}

}  // namespace coreml_ep::cpu
