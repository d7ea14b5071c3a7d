// Real points cost one product each, but more than six of them amplify rounding errors. Longer runs use
// roots of unity, which do not, and where a conjugate pair costs three products.
#include "cpu/bilinear.h"

#include <array>
#include <complex>
#include <mutex>
#include <numbers>

#include "cpu/kernels/winograd.h"

namespace coreml_ep::cpu {
namespace {

using Complex = std::complex<double>;
using Numbers = std::vector<Complex>;

// The coefficients, lowest first, of the product of (x - point) over all points but the one at `skipped`.
Numbers vanishing(const Numbers& points, size_t skipped) {
  Numbers polynomial(points.size() + 1);
  polynomial[0] = 1;
  for (size_t i = 0; i < points.size(); ++i) {
    if (i == skipped) continue;
    for (size_t j = points.size(); j > 0; --j) polynomial[j] = polynomial[j - 1] - points[i] * polynomial[j];
    polynomial[0] *= -points[i];
  }
  return polynomial;
}

Numbers powers(Complex point, int64_t count, Complex first) {
  Numbers result{first};
  while (std::ssize(result) < count) result.push_back(result.back() * point);
  return result;
}

// Appends real * Re(x) + imaginary * Im(x) for each x.
void append(std::vector<float>& to, const Numbers& numbers, double real, double imaginary) {
  for (const Complex x : numbers) to.push_back(static_cast<float>(real * x.real() + imaginary * x.imag()));
}

// `points` are closed under conjugation. Infinity joins them as the last one.
Bilinear from_points(const Numbers& points, int64_t taps) {
  const int64_t inputs = std::ssize(points) + 1, outputs = inputs - taps + 1;
  Bilinear algorithm{taps, outputs, inputs, 0};
  std::vector<float> columns;
  for (size_t i = 0; i < points.size(); ++i) {
    const Complex point = points[i];
    if (point.imag() < 0) continue;
    Complex norm = 1;
    for (const Complex other : points) norm *= other == point ? 1 : point - other;
    const Numbers filter = powers(point, taps, 1.0 / norm), input = vanishing(points, i),
                  output = powers(point, outputs, 1);
    const auto add = [&](std::array<double, 6> factors) {
      append(algorithm.filter, filter, factors[0], factors[1]);
      append(columns, output, factors[2], factors[3]);
      append(algorithm.input, input, factors[4], factors[5]);
    };
    if (point.imag() == 0) {
      add({1, 0, 1, 0, 1, 0});
      continue;
    }
    // (a + bi)(c + di) from a(c + d), (a + b)d and (b - a)c, and twice the real part for the conjugate
    add({1, 0, 1, 1, 2, -2});
    add({1, 1, 0, 1, -2, 0});
    add({-1, 1, 1, 0, 0, -2});
  }
  append(algorithm.input, vanishing(points, points.size()), 1, 0);
  algorithm.products = std::ssize(algorithm.input) / inputs;
  algorithm.filter.resize(algorithm.products * taps);
  columns.resize(algorithm.products * outputs);
  algorithm.filter.back() = columns.back() = 1;
  for (int64_t i = 0; i < outputs; ++i) {
    for (int64_t p = 0; p < algorithm.products; ++p) algorithm.output.push_back(columns[p * outputs + i]);
  }
  return algorithm;
}

Numbers zero_and_roots_of_unity(int order) {
  Numbers points{0, 1, -1};
  for (int i = 1; i < order / 2; ++i) {
    const Complex root = std::polar(1.0, 2 * std::numbers::pi * i / order);
    points.insert(points.end(), {root, std::conj(root)});
  }
  return points;
}

}  // namespace

std::span<const Bilinear> bilinear_algorithms(int64_t taps) {
  static std::array<std::vector<Bilinear>, kMaxBilinearTaps + 1> algorithms;
  static std::array<std::once_flag, kMaxBilinearTaps + 1> made;
  std::call_once(made.at(taps), [taps] {
    std::vector<Numbers> sets{{0, 1, -1}, {0, kNearPoint, -kNearPoint, kFarPoint, -kFarPoint}};
    for (const int order : {8, 12, 16, 20, 24}) sets.push_back(zero_and_roots_of_unity(order));
    for (const Numbers& points : sets) {
      if (std::ssize(points) >= taps) algorithms[taps].push_back(from_points(points, taps));
    }
  });
  return algorithms[taps];
}

}  // namespace coreml_ep::cpu
