// The step for max pooling of 8-bit tensors with channels last.
#include "cpu/machine/isa.h"
#include "cpu/ops/channels_last.h"
#include "cpu/steps/matmul/blocking.h"
#include "cpu/steps/matmul/patches.h"

namespace coreml_ep::cpu {
namespace {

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

const Steps kSteps{{&max_pool_bytes, pool_bytes}};

}  // namespace
}  // namespace coreml_ep::cpu
