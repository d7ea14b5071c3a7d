// The steps for depthwise convolution, pooling and the moments of normalisations with channels last.
#include <cmath>
#include <numeric>

#include "cpu/kernels/channelwise.h"
#include "cpu/machine/isa.h"
#include "cpu/ops/channels_last.h"
#include "cpu/steps/matmul/engine.h"
#include "cpu/steps/matmul/patches.h"

namespace coreml_ep::cpu {
namespace {

using mil::ceil_div;

constexpr int64_t kPieceFloats = 8 << 10;  // of the output: its activation finds it in the first-level cache
constexpr int64_t kPositionUnit = 8;       // whole depthwise tiles

// Calls body(piece of an output line, the line's first position in the output) on all threads.
template <class Body>
void for_pieces(const Window& w, int64_t batch, int64_t channels, const Call& call, const float* weights,
                const Body& body) {
  const int64_t length = mil::round_up(ceil_div(kPieceFloats, channels), kPositionUnit);
  const int64_t pieces = ceil_div(w.width.out, length),
                cost = w.width.out * channels * (w.taps() + 2) / pieces;
  call.threads.for_ranges(batch * w.out_lines() * pieces, cost, [&](int64_t begin, int64_t end) {
    auto* sources = reinterpret_cast<WindowLine::Source*>(
        thread_scratch(w.depth.kernel * w.height.kernel * sizeof(WindowLine::Source)));
    WindowLine piece{sources,          0,          channels, w.width.in, w.width.kernel, w.width.stride,
                     w.width.dilation, w.width.pad};
    for (int64_t i = begin; i < end; ++i) {
      const int64_t line = i / pieces;
      const float* image = call.in(0) + line / w.out_lines() * w.in_count() * channels;
      piece.source_count = 0;
      w.for_lines(line % w.out_lines(), [&](int64_t source, int64_t kernel_line) {
        sources[piece.source_count++] = {
            image + source * w.width.in * channels,
            weights ? weights + kernel_line * w.width.kernel * channels : nullptr};
      });
      piece.begin = i % pieces * length;
      piece.end = std::min(piece.begin + length, w.width.out);
      piece.out = call.out() + line * w.width.out * channels;
      body(piece, line * w.width.out);
    }
  });
}

Step depthwise(const Op& op) {
  const Product product = product_of(op).value();
  const Window w = product.params.window;
  const EpilogueOf epilogue_of(product);
  const auto run = [=, batch = op[0].dim(0), channels = op[0].dim(-1)](const Call& call) {
    const Epilogue epilogue = epilogue_of(call);
    for_pieces(w, batch, channels, call, call.in(kWeight), [&](const WindowLine& piece, int64_t position) {
      kernels<ChannelwiseKernels>().convolve(piece, epilogue.at(position, 0).in_registers());
      epilogue.afterwards(piece.out + piece.begin * channels, channels, piece.end - piece.begin, channels);
    });
  };
  return {.run = run, .overwrite = 1U << kResidual, .flops = 2 * w.taps() * op.output().count()};
}

Step pool(const Op& op) {
  const Pooling pooling = op.record<Pooling>();
  const Window w = pooling.window;
  const int64_t taps = pooling.exclude_padding ? 0 : w.taps();
  const auto run = [=, batch = op[0].dim(0), channels = op[0].dim(-1),
                    average = pooling.average](const Call& call) {
    const ChannelwiseKernels& vector = kernels<ChannelwiseKernels>();
    for_pieces(w, batch, channels, call, nullptr, [&](const WindowLine& piece, int64_t) {
      average ? vector.average(piece, taps) : vector.maximum(piece);
    });
  };
  return {.run = run, .flops = w.taps() * op.output().count()};
}

Step pool_bytes(const Op& op) {
  const Patches patches(op.record<Pooling>().window, op[0].shape(), /*element_size=*/1);
  const bool is_signed = op[0].dtype() == DType::int8;
  const auto run = [=, taps = patches.tap_offsets(1)](const Call& call) {
    const auto* x = call.in<uint8_t>(0);
    if (patches.is_padded()) {
      patches.pad(call.scratch, is_signed ? -128 : 0, call.threads,
                  [&](int64_t first, int64_t count, std::byte* to) { std::memcpy(to, x + first, count); });
      x = reinterpret_cast<const uint8_t*>(call.scratch);
    }
    const int64_t channels = patches.channels();
    const auto maximum = kernels<QuantizationKernels>().maximum;
    call.threads.for_ranges(patches.rows(), channels * patches.taps(), [&](int64_t begin, int64_t end) {
      int64_t offsets[kMaxBlockRows];
      for (int64_t row = begin; row < end; ++row) {
        const int64_t i = (row - begin) % kMaxBlockRows;
        if (i == 0) patches.row_offsets(row, std::min(kMaxBlockRows, end - row), offsets);
        maximum(is_signed, x + offsets[i], taps.data(), patches.taps(), call.out<uint8_t>() + row * channels,
                channels);
      }
    });
  };
  return {run, patches.is_padded() ? patches.padded_bytes() : 0};
}

// Moments are taken over pieces that stay in cache and then merged, so the input is fetched once.
struct Moments {
  static constexpr int64_t kLength = 128;  // positions in a piece
  int64_t batch, positions, channels, groups;
  double epsilon;

  int64_t pieces() const { return ceil_div(positions, kLength); }
  int64_t rows(int64_t piece) const { return std::min(kLength, positions - piece * kLength); }

  // `partial` holds each piece's means and sums of squares.
  void merge(const float* partial, float* means, float* factors) const {
    auto* sums = reinterpret_cast<double*>(thread_scratch(2 * channels * sizeof(double)));
    double* squares = sums + channels;
    std::fill_n(sums, 2 * channels, 0.0);
    for (int64_t piece = 0; piece < pieces(); ++piece, partial += 2 * channels) {
      const auto weight = static_cast<double>(rows(piece));
      for (int64_t c = 0; c < channels; ++c) {
        sums[c] += weight * partial[c];
        squares[c] += weight * partial[c] * partial[c] + partial[channels + c];
      }
    }
    const int64_t size = channels / groups;
    const auto mean_of = [&](const double* x) {
      return std::accumulate(x, x + size, 0.0) / static_cast<double>(positions * size);
    };
    for (int64_t first = 0; first < channels; first += size) {
      const double mean = mean_of(sums + first),
                   variance = std::max(mean_of(squares + first) - mean * mean, 0.0);
      std::fill_n(means + first, size, static_cast<float>(mean));
      std::fill_n(factors + first, size, static_cast<float>(1 / std::sqrt(variance + epsilon)));
    }
  }

  void operator()(const Call& call) const {
    const auto partial = [&](int64_t i) { return reinterpret_cast<float*>(call.scratch) + i * 2 * channels; };
    call.threads.for_ranges(batch * pieces(), 2 * rows(0) * channels, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const int64_t piece = i % pieces(), position = i / pieces() * positions + piece * kLength;
        kernels<ChannelwiseKernels>().moments(call.in(0) + position * channels, rows(piece), channels,
                                              partial(i), partial(i) + channels);
      }
    });
    for (int64_t image = 0; image < batch; ++image) {
      merge(partial(image * pieces()), call.out(0) + image * channels, call.out(1) + image * channels);
    }
  }
};

Step moments(const Op& op) {
  const int64_t batch = op[0].dim(0), channels = op[0].dim(-1);
  const Moments run{batch, op[0].count() / batch / channels, channels, op.integer("groups"),
                    op.param("epsilon").real};
  return {.run = run,
          .scratch_bytes = batch * run.pieces() * 2 * channels * sizeof(float),
          .flops = 3 * op[0].count()};
}

const Steps kSteps{{&depthwise_last, depthwise},
                   {&pool_last, pool},
                   {&max_pool_bytes, pool_bytes},
                   {&moments_last, moments}};

}  // namespace
}  // namespace coreml_ep::cpu
