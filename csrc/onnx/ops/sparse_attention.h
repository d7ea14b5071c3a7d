// The inputs of SparseAttention, for its builder and for the runtime, which rounds its total length.
#pragma once

#include <cstdint>

namespace coreml_ep::onnx {

struct BlockSparse {
  enum Input : uint8_t {
    kQuery,
    kKey,
    kValue,
    kPastKey,
    kPastValue,
    kRowStarts,
    kColumns,
    kTotalLength,
    kLengths,
    kCos,
    kSin,
  };
};

}  // namespace coreml_ep::onnx
