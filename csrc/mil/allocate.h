// Memory for tensors and weights: uninitialised, aligned to 64 bytes, and followed by 64 bytes that vector
// loads may read. Large blocks are mapped, so that freeing one returns it to the system.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace coreml_ep::mil {

enum class Placement : uint8_t {
  alone,
  // For packed weights. Every run reads them all, which overflows the TLB unless they share huge pages.
  side_by_side,
};

std::shared_ptr<std::byte> allocate(size_t size, Placement placement = Placement::alone);

}  // namespace coreml_ep::mil
