// Extends a KV cache with one copy of each row, or none where past and present are one buffer.
#include "mil/ops/kv_cache.h"

#include <cstring>

#include "cpu/step.h"

namespace coreml_ep::cpu {
namespace {

Step extend_cache(const Op& op) {
  const int64_t batch = op[0].dim(0), heads = op[0].dim(1), added = op[0].dim(2);
  const int64_t old = op[1] ? op[1].dim(2) : 0, length = op.integer("length");
  const int64_t row = op[0].dim(3) * mil::size_of(op[0].dtype());
  return {[=](const Call& call) {
    const auto* kept = call.in<int32_t>(2);
    for (int64_t b = 0; b < batch; ++b) {
      if (kept[b] < 0 || kept[b] > old || kept[b] + added > length) {
        fail("batch entry ", b, " claims ", kept[b], " past tokens and adds ", added,
             ", but the cache holds ", old, " and has room for ", length);
      }
    }
    call.threads.for_ranges(batch * heads, length * row / 4, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const int64_t count = kept[i / heads];
        std::byte* to = call.out<std::byte>() + i * length * row;
        if (added > 0) std::memcpy(to + count * row, call.in<std::byte>(0) + i * added * row, added * row);
        if (call.inputs[1] == call.outputs[0]) continue;
        if (count > 0) std::memcpy(to, call.in<std::byte>(1) + i * old * row, count * row);
        std::memset(to + (count + added) * row, 0, (length - count - added) * row);
      }
    });
  }};
}

Step clear_tail(const Op& op) {
  const int64_t batch = op[0].dim(0), heads = op[0].dim(1), rows = op[0].dim(2), width = op[0].dim(3);
  return {[=](const Call& call) {
    call.threads.for_ranges(batch * heads, rows * width, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const int64_t size = rows * width,
                      filled = std::clamp<int64_t>(call.in<int32_t>(1)[i / heads], 0, rows) * width;
        std::fill_n(std::copy_n(call.in(0) + i * size, filled, call.out() + i * size), size - filled, 0.0F);
      }
    });
  }};
}

const Steps kSteps{{&mil::extend_cache, extend_cache}, {&mil::clear_tail, clear_tail}};

}  // namespace
}  // namespace coreml_ep::cpu
