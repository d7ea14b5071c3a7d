// A square is transformed along one axis and then the other, one vector of channels at a time.
#include "cpu/kernels/winograd.h"

#include "cpu/kernels/finisher.h"
#include "cpu/kernels/winograd_points.h"

namespace coreml_ep::cpu {
namespace {

template <int kInputs, int kTaps>
HWY_NOINLINE void weigh_squares(const Filters f, float* planes, int64_t plane_step) {
  for (int64_t c = 0; c < f.count; c += kLanes) {
    Vec half[kInputs][kTaps];
    unroll<kTaps>([&](int j) COREML_EP_INLINE {
      Points<kInputs>::weigh(
          kTaps, [&](int64_t i) COREML_EP_INLINE { return load(f.data + c + (i * kTaps + j) * f.tap_step); },
          [&](int i, Vec v) COREML_EP_INLINE { half[i][j] = v; });
    });
    unroll<kInputs>([&](int i) COREML_EP_INLINE {
      Points<kInputs>::weigh(
          kTaps, [&](int64_t j) COREML_EP_INLINE { return half[i][j]; },
          [&](int j, Vec v) COREML_EP_INLINE { store(v, planes + c + (i * kInputs + j) * plane_step); });
    });
  }
}

template <int kInputs, bool kSquare>
void weigh(const Filters& f, float* planes, int64_t plane_step) {
  if constexpr (kSquare) {
    f.taps == 3 ? weigh_squares<kInputs, 3>(f, planes, plane_step)
                : weigh_squares<kInputs, kInputs - 1>(f, planes, plane_step);
  } else {
    for (int64_t c = 0; c < f.count; c += kLanes) {
      Points<kInputs>::weigh(
          f.taps, [&](int64_t tap) COREML_EP_INLINE { return load(f.data + c + tap * f.tap_step); },
          [&](int plane, Vec v) COREML_EP_INLINE { store(v, planes + c + plane * plane_step); });
    }
  }
}

// One vector of channels. An inner tile meets no padding.
template <int kInputs, bool kSquare, bool kInner>
HWY_INLINE void forward_vector(const Tile& tile, const float* x, int64_t count, float* planes) {
  const auto evaluate_row = [&](int i, const auto& put) COREML_EP_INLINE {
    const auto get = [&](int j) COREML_EP_INLINE {
      const bool inside = kInner || (i >= tile.top && i < tile.bottom && j >= tile.left && j < tile.right);
      const float* from = x + tile.origin + i * tile.row_step + j * tile.column_step;
      if (kInner && j >= 2) __builtin_prefetch(from + tile.ahead, 0, 2);
      return inside ? load(from, count) : splat(0);
    };
    Points<kInputs>::evaluate(get, put);
  };
  const auto put = [&](int plane, Vec v) COREML_EP_INLINE { store(v, planes + plane * tile.plane_step); };
  if constexpr (kSquare) {
    Vec half[kInputs][kInputs];
    unroll<kInputs>([&](int i) COREML_EP_INLINE {
      evaluate_row(i, [&](int j, Vec v) COREML_EP_INLINE { half[i][j] = v; });
    });
    unroll<kInputs>([&](int j) COREML_EP_INLINE {
      Points<kInputs>::evaluate([&](int i) COREML_EP_INLINE { return half[i][j]; },
                                [&](int i, Vec v) COREML_EP_INLINE { put(i * kInputs + j, v); });
    });
  } else {
    evaluate_row(0, put);
  }
}

template <int kInputs, bool kSquare>
void forward(const Tile& tile, const float* x, float* planes) {
  int64_t c = 0;
  if (tile.right - tile.left == kInputs && (!kSquare || tile.bottom - tile.top == kInputs)) {
    for (; c + kLanes <= tile.channels; c += kLanes)
      forward_vector<kInputs, kSquare, true>(tile, x + c, kLanes, planes + c);
  }
  for (; c < tile.channels; c += kLanes)
    forward_vector<kInputs, kSquare, false>(tile, x + c, tile.channels - c, planes + c);
}

// The outputs of a square are known when it is compiled, since its half-way values must stay in registers.
template <int kInputs, int kOutputs>
HWY_INLINE void backward_square(const Tile& tile, const float* planes, const Finisher& finisher) {
  Vec half[kInputs - 1][kInputs];
  unroll<kInputs>([&](int j) COREML_EP_INLINE {
    interpolate<kInputs>(
        kOutputs, kOutputs,
        [&](int i) COREML_EP_INLINE { return load(planes + (i * kInputs + j) * tile.plane_step); },
        [&](int i, Vec v) COREML_EP_INLINE { half[i][j] = v; });
  });
  unroll<kOutputs>([&](int i) COREML_EP_INLINE {
    if (i >= tile.bottom) return;
    interpolate<kInputs>(
        kOutputs, kOutputs, [&](int j) COREML_EP_INLINE { return half[i][j]; },
        [&](int j, Vec v) COREML_EP_INLINE {
          const int64_t offset = tile.origin + i * tile.row_step + j * tile.column_step;
          finisher.fetch(offset + tile.ahead);
          if (j < tile.right) finisher.put(v, offset);
        });
  });
}

template <int kInputs, bool kSquare>
void backward(const Tile& tile, int64_t outputs, const float* planes, const Finish& finish, float* y) {
  for (int64_t c = 0; c < tile.channels; c += kLanes, planes += kLanes) {
    const Finisher finisher(finish, y, c, tile.channels - c);
    if constexpr (kSquare) {
      outputs == 2 ? backward_square<kInputs, 2>(tile, planes, finisher)
                   : backward_square<kInputs, kInputs - 2>(tile, planes, finisher);
    } else {
      interpolate<kInputs>(
          outputs, tile.right,
          [&](int plane) COREML_EP_INLINE { return load(planes + plane * tile.plane_step); },
          [&](int j, Vec v) COREML_EP_INLINE {
            finisher.fetch(tile.origin + j * tile.column_step + tile.ahead);
            finisher.put(v, tile.origin + j * tile.column_step);
          });
    }
  }
}

template <int kInputs, bool kSquare = false>
constexpr TileTransforms kTransforms{kInputs, kInputs <= 6 ? kInputs - 1 : kInputs - 2,
                                     weigh<kInputs, kSquare>, forward<kInputs, kSquare>,
                                     backward<kInputs, kSquare>};

}  // namespace

template <>
const WinogradKernels& table_for<WinogradKernels, kIsa>() {
  static constexpr WinogradKernels table{
      {kTransforms<6, true>, kTransforms<4, true>},
      {kTransforms<26>, kTransforms<18>, kTransforms<14>, kTransforms<10>, kTransforms<6>}};
  return table;
}

}  // namespace coreml_ep::cpu
