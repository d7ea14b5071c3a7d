// The formats of GGUF files, in which a row of weights is a list of blocks that each hold their own scales.
#pragma once

#include <cstdint>
#include <string_view>

namespace coreml_ep::mil {

struct GgmlFormat {
  int64_t id;  // ggml's number for the type
  std::string_view name;
  int64_t elements, bytes;  // of a block
  void (*decode)(const uint8_t* blocks, int64_t count, float* out);
};

inline constexpr int64_t kGgmlFp32 = 0;

const GgmlFormat* find_ggml_format(int64_t id);  // null for one that ONNX Runtime lacks too

}  // namespace coreml_ep::mil
