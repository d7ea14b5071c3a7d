// The NCHWc layout: a tensor of shape [N, C, H, W] whose elements lie as [N, C / block, H, W, block].
// These are plain reshapes and transpositions, so the builder cancels one against its inverse.
#pragma once

#include "mil/builder.h"

namespace coreml_ep::mil {

inline constexpr int64_t kNarrowBlock = 8, kWideBlock = 16;  // the sizes that ONNX Runtime has

// Both fail unless the channels fill whole blocks.
Value block_channels(Value x, int64_t block);
Value unblock_channels(Value x, int64_t block);

// The transposition in block_channels, if `x` is its result or a reshape of that. Otherwise null.
// There is none for an image of one pixel, which is the same in both layouts.
const Op* blocking_of(Value x);

// An [N, C, H, W] tensor as its first channels, and the number that fills the others.
struct PaddedChannels {
  Value real;
  double fill = 0;

  Value padded_to(int64_t channels) const;  // or cut to that many
};
PaddedChannels without_padding(Value x);  // all channels are real unless a pad added some

}  // namespace coreml_ep::mil
