// The LSTM kernel: one large product gives every step's input to the gates, and each step then adds the
// product of the last state with the packed recurrent weight, which stays in the threads' caches.
#include "mil/ops/recurrent.h"

#include <cstring>

#include "cpu/gemm.h"
#include "cpu/isa.h"

namespace coreml_ep::cpu {
namespace {

// `gates` holds the sums of the input, forget, output and cell gates, and is used up.
void advance(float* gates, float* cell, float* state, int64_t hidden) {
  const auto& k = kernels<ElementwiseKernels>();
  constexpr Activation kSigmoid{Activation::Kind::sigmoid}, kTanh{Activation::Kind::tanh};
  float *input = gates, *forget = input + hidden, *output = forget + hidden, *candidate = output + hidden;
  k.activate(kSigmoid, gates, gates, 3 * hidden);
  k.activate(kTanh, candidate, candidate, hidden);
  k.combine(Arithmetic::mul, input, 1, candidate, 1, candidate, hidden);
  k.combine(Arithmetic::mul, forget, 1, cell, 1, cell, hidden);
  k.combine(Arithmetic::add, candidate, 1, cell, 1, cell, hidden);
  k.activate(kTanh, cell, state, hidden);
  k.combine(Arithmetic::mul, output, 1, state, 1, state, hidden);
}

Step lstm(const Op& op) {
  const int64_t steps = op[0].dim(0), batch = op[0].dim(1), features = op[0].dim(2);
  const int64_t hidden = op[4].dim(1), width = 4 * hidden;
  if (!op[3].constant() || !op[4].constant()) fail("the weights of an lstm must be constants");
  const PackedWeight weight = pack_constant(op[3].constant(), true, features, width);
  const PackedWeight recurrence = pack_constant(op[4].constant(), true, hidden, width);

  const auto run = [=](const Call& call) {
    auto* gates = reinterpret_cast<float*>(call.scratch);
    multiply({steps * batch,
              width,
              features,
              call.in(0),
              features,
              weight.get(),
              gates,
              width,
              {.bias = call.in(5)}},
             call.threads);

    const size_t state_bytes = batch * hidden * sizeof(float);
    const float* last = call.in(1);
    float *state = call.out(0), *cell = call.out(2);
    std::memcpy(cell, call.in(2), state_bytes);
    for (int64_t t = 0; t < steps; ++t, gates += batch * width, state += batch * hidden) {
      const Epilogue accumulate{.residual = gates, .residual_stride = width};
      multiply({batch, width, hidden, last, hidden, recurrence.get(), gates, width, accumulate},
               call.threads);
      call.threads.for_ranges(batch, 40 * hidden, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i)
          advance(gates + i * width, cell + i * hidden, state + i * hidden, hidden);
      });
      last = state;
    }
    std::memcpy(call.out(1), last, state_bytes);
  };
  return {.run = run,
          .scratch_bytes = steps * batch * width * sizeof(float),
          .packed = 1 << 3 | 1 << 4,
          .flops = 2 * steps * batch * width * (features + hidden)};
}

const Kernels kKernels{{&mil::lstm, lstm}};

}  // namespace
}  // namespace coreml_ep::cpu
