// The step that inverts matrices. Threads share the batch, and invert each matrix in a padded copy.
#include "cpu/kernels/inverse.h"

#include <algorithm>

#include "cpu/machine/isa.h"
#include "cpu/step.h"
#include "mil/ops/inverse.h"

namespace coreml_ep::cpu {
namespace {

constexpr int64_t kMaxShares = 32;  // of the batch; each needs working memory of its own

template <class T>
Step invert_with(const Op& op, void (*invert)(const Inversion<T>&)) {
  const int64_t size = op[0].dim(-1), stride = mil::round_up(size, kInversePanel);
  const int64_t batch = op[0].count() / (size * size), shares = std::min(batch, kMaxShares);
  const int64_t row_bytes = (size + kInversePanel) * stride * sizeof(T);
  const int64_t share_bytes = row_bytes + stride * sizeof(int64_t), flops = 2 * size * size * stride;
  const auto run = [=](const Call& call) {
    call.threads.for_ranges(shares, batch / shares * (flops + 256), [&](int64_t begin, int64_t end) {
      std::byte* memory = call.scratch + begin * share_bytes;
      T* work = reinterpret_cast<T*>(memory);
      const Inversion<T> inversion{work, size, stride, work + size * stride,
                                   reinterpret_cast<int64_t*>(memory + row_bytes)};
      for (int64_t matrix = batch * begin / shares; matrix < batch * end / shares; ++matrix) {
        const T* x = call.in<T>(0) + matrix * size * size;
        T* y = call.out<T>() + matrix * size * size;
        std::fill_n(work, size * stride, T{0});
        for (int64_t i = 0; i < size; ++i) std::copy_n(x + i * size, size, work + i * stride);
        invert(inversion);
        for (int64_t i = 0; i < size; ++i) std::copy_n(work + i * stride, size, y + i * size);
      }
    });
  };
  return {.run = run, .scratch_bytes = static_cast<size_t>(shares * share_bytes), .flops = batch * flops};
}

Step inverse(const Op& op) {
  const InverseKernels& table = kernels<InverseKernels>();
  return op[0].dtype() == DType::fp64 ? invert_with(op, table.doubles) : invert_with(op, table.floats);
}

const Steps kSteps{{&mil::matrix_inverse, inverse}, {&mil::fp64_inverse, inverse}};

}  // namespace
}  // namespace coreml_ep::cpu
