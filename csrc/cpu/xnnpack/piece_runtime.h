// One piece of a layer as an XNNPACK runtime of one node, without threads of its own.
// The subgraph API is used because it is the same from Debian 12's snapshot to today's; the operator API is
// not.
#pragma once

#include "cpu/xnnpack/layer.h"

struct xnn_runtime;

namespace coreml_ep::xnnpack {

inline constexpr size_t kOverread = 16;  // bytes that XNNPACK may read after an input

class PieceRuntime {
 public:
  // `filters` is [groups, outputs, taps, inputs] for the whole layer, or null for a pool.
  PieceRuntime(const Layer& layer, const Piece& piece, mil::Bytes filters);

  // From the piece's first input pixel, to its channels alone. One thread at a time.
  void run(const void* input, void* output);

 private:
  // XNNPACK may refer to these for as long as the runtime lives.
  mil::Bytes filters_;
  std::shared_ptr<std::byte> bias_;
  std::vector<float> scales_;
  std::shared_ptr<xnn_runtime> runtime_;
};

}  // namespace coreml_ep::xnnpack
