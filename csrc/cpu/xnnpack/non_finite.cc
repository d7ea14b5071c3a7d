#include "cpu/xnnpack/non_finite.h"

#include <numeric>

#include "cpu/kernels/reduction.h"
#include "cpu/machine/isa.h"

namespace coreml_ep::xnnpack {
namespace {

// A sum that overflows gives a false alarm, which only costs time.
bool are_finite(const float* x, int64_t count) {
  float sum = 0;
  cpu::kernels<cpu::ReductionKernels>().reduce_rows(cpu::Reduction::sum, x, &sum, 1, count);
  return std::isfinite(sum);
}

// The input under one output pixel.
struct Patch {
  const Layer& layer;
  const Piece& piece;
  const float* image;
  int64_t row, column;

  // Calls visit(input pixel, tap) for each tap that is not over padding.
  template <class Visit>
  void for_taps(const Visit& visit) const {
    const cpu::WindowAxis &h = piece.height, &w = piece.width;
    const cpu::Range rows = h.taps_inside(row), columns = w.taps_inside(column);
    for (int64_t i = rows.begin; i < rows.end; ++i) {
      for (int64_t j = columns.begin; j < columns.end; ++j)
        visit(image + (h.source(row, i) * w.in + w.source(column, j)) * layer.input_channels(),
              i * w.kernel + j);
    }
  }

  bool is_finite() const {
    bool finite = true;
    for_taps([&](const float* x, int64_t) { finite = finite && are_finite(x, layer.input_channels()); });
    return finite;
  }

  // As in the provider's own kernel, a NaN wins a maximum.
  float pooled(int64_t channel) const {
    float peak = -INFINITY, sum = 0, count = 0;
    for_taps([&](const float* x, int64_t) {
      peak = std::isnan(peak) || peak > x[channel] ? peak : x[channel];
      sum += x[channel];
      ++count;
    });
    return layer.kind == Layer::Kind::max_pool ? peak : sum / count;
  }

  float product(const float* filters, int64_t channel) const {
    float sum = 0;
    for_taps([&](const float* x, int64_t tap) {
      const float* weights = filters + (channel * layer.taps() + tap) * layer.inputs;
      sum = std::inner_product(weights, weights + layer.inputs, x + channel / layer.outputs * layer.inputs,
                               sum);
    });
    return sum;
  }
};

}  // namespace

void redo_non_finite(const Layer& layer, const Piece& piece, const float* filters, const float* input,
                     float* output) {
  const int64_t image_size = piece.height.in * piece.width.in * layer.input_channels();
  if (are_finite(input, piece.images * image_size)) return;
  const mil::Bytes bias_bytes = layer.bias ? layer.bias->bytes() : nullptr;
  const auto* bias = reinterpret_cast<const float*>(bias_bytes.get());
  for (int64_t pixel = 0; pixel < piece.images * piece.height.out * piece.width.out; ++pixel) {
    const int64_t line = pixel / piece.width.out;
    const Patch patch{layer, piece, input + line / piece.height.out * image_size, line % piece.height.out,
                      pixel % piece.width.out};
    if (patch.is_finite()) continue;
    for (int64_t i = 0; i < piece.channels; ++i) {
      const int64_t channel = piece.first_channel + i;
      const float sum = filters ? patch.product(filters, channel) : patch.pooled(channel);
      // std::clamp returns a NaN as it is.
      output[pixel * piece.channels + i] =
          std::clamp(bias ? sum + bias[channel] : sum, layer.low, layer.high);
    }
  }
}

}  // namespace coreml_ep::xnnpack
