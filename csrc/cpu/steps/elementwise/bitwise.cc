// The step for bitwise_and. Bits do not care about the element type, so it works on bytes.
#include "mil/ops/bitwise.h"

#include "cpu/step.h"

namespace coreml_ep::cpu {
namespace {

Step bitwise_and(const Op& op) {
  const auto size = static_cast<int64_t>(op.output().type().bytes());
  return {[=](const Call& call) {
    const auto *x = call.in<uint8_t>(0), *y = call.in<uint8_t>(1);
    auto* out = call.out<uint8_t>();
    call.threads.for_ranges(size, 1, [=](int64_t begin, int64_t end) {
      std::transform(x + begin, x + end, y + begin, out + begin, std::bit_and());
    });
  }};
}

const Steps kSteps{{&mil::bitwise_and, bitwise_and}};

}  // namespace
}  // namespace coreml_ep::cpu
