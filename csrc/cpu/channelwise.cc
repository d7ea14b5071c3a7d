// The steps for depthwise convolution, pooling and group normalisation with channels last.
#include "cpu/kernels/channelwise.h"

#include <cmath>
#include <numeric>

#include "cpu/channels_last.h"
#include "cpu/isa.h"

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
  const Window w = window_of(op);
  const EpilogueOf epilogue_of(op);
  const auto run = [=, batch = op[0].dim(0), channels = op[0].dim(-1)](const Call& call) {
    const Epilogue epilogue = epilogue_of(call, channels);
    for_pieces(w, batch, channels, call, call.in(kWeight), [&](const WindowLine& piece, int64_t position) {
      kernels<ChannelwiseKernels>().convolve(piece, epilogue.at(position, 0).in_registers());
      epilogue.afterwards(piece.out + piece.begin * channels, channels, piece.end - piece.begin, channels);
    });
  };
  return {.run = run, .overwrite = epilogue_of.overwrite(), .flops = 2 * w.taps() * op.output().count()};
}

Step pool(const Op& op) {
  const Window w = window_of(op);
  const int64_t taps = op.flag("exclude_padding_from_average") ? 0 : w.taps();
  const auto run = [=, batch = op[0].dim(0), channels = op[0].dim(-1),
                    average = op.flag("average")](const Call& call) {
    const ChannelwiseKernels& vector = kernels<ChannelwiseKernels>();
    for_pieces(w, batch, channels, call, nullptr, [&](const WindowLine& piece, int64_t) {
      average ? vector.average(piece, taps) : vector.maximum(piece);
    });
  };
  return {.run = run, .flops = w.taps() * op.output().count()};
}

// Moments are taken over pieces that stay in cache and then merged, so the input is read from memory twice.
struct GroupNorm {
  int64_t batch, positions, channels, groups, length, pieces;
  double epsilon;

  int64_t rows(int64_t piece) const { return std::min(length, positions - piece * length); }

  // From each piece's means and sums of squares to each channel's mean and factor, in the first piece's
  // place.
  void merge(float* moments) const {
    const int64_t size = channels / groups;
    auto* sums = reinterpret_cast<double*>(thread_scratch(2 * channels * sizeof(double)));
    double* squares = sums + channels;
    std::fill_n(sums, 2 * channels, 0.0);
    for (int64_t piece = 0; piece < pieces; ++piece) {
      const float* means = moments + piece * 2 * channels;
      const auto weight = static_cast<double>(rows(piece));
      for (int64_t c = 0; c < channels; ++c) {
        sums[c] += weight * means[c];
        squares[c] += weight * means[c] * means[c] + means[channels + c];
      }
    }
    const auto count = static_cast<double>(positions * size);
    for (int64_t first = 0; first < channels; first += size) {
      const double mean = std::accumulate(sums + first, sums + first + size, 0.0) / count;
      const double variance =
          std::accumulate(squares + first, squares + first + size, 0.0) / count - mean * mean;
      std::fill_n(moments + first, size, static_cast<float>(mean));
      std::fill_n(moments + channels + first, size,
                  static_cast<float>(1 / std::sqrt(std::max(variance, 0.0) + epsilon)));
    }
  }

  void operator()(const Call& call) const {
    const ChannelwiseKernels& vector = kernels<ChannelwiseKernels>();
    const auto moments = [&](int64_t index) {
      return reinterpret_cast<float*>(call.scratch) + index * 2 * channels;
    };
    const auto each_piece = [&](const auto& body) {
      call.threads.for_ranges(batch * pieces, 2 * rows(0) * channels, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i)
          body(i, (i / pieces * positions + i % pieces * length) * channels);
      });
    };
    each_piece([&](int64_t i, int64_t offset) {
      vector.moments(call.in(0) + offset, rows(i % pieces), channels, moments(i), moments(i) + channels);
    });
    for (int64_t image = 0; image < batch; ++image) merge(moments(image * pieces));
    each_piece([&](int64_t i, int64_t offset) {
      const float* merged = moments(i / pieces * pieces);
      vector.standardise(call.in(0) + offset, rows(i % pieces), channels, merged, merged + channels,
                         call.out() + offset);
    });
  }
};

Step group_norm(const Op& op) {
  constexpr int64_t kLength = 128;
  const int64_t batch = op[0].dim(0), channels = op[0].dim(-1), positions = op[0].count() / batch / channels;
  const GroupNorm norm{batch,
                       positions,
                       channels,
                       op.integer("groups"),
                       kLength,
                       ceil_div(positions, kLength),
                       op.param("epsilon").real};
  return {.run = norm, .scratch_bytes = batch * norm.pieces * 2 * channels * sizeof(float), .overwrite = 1};
}

const Kernels kKernels{{&depthwise_last, depthwise}, {&pool_last, pool}, {&group_norm_last, group_norm}};

}  // namespace
}  // namespace coreml_ep::cpu
