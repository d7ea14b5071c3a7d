// Linear attention. The threads share out the heads of all sequences, and each takes one through its tokens.
#include "mil/ops/linear_attention.h"

#include "cpu/kernels/elementwise.h"
#include "cpu/kernels/linear_attention.h"
#include "cpu/machine/isa.h"
#include "cpu/step.h"

namespace coreml_ep::cpu {
namespace {

using enum mil::LinearAttention::Operand;

constexpr float kNoDecay = 1;
constexpr int64_t kExpCost = 8;  // in float additions

class Recurrence {
 public:
  explicit Recurrence(const Op& op)
      : sequences_(op[kState].dim(0)),
        length_(op[kQuery].dim(1)),
        heads_(op[kState].dim(1)),
        query_heads_(op[kQuery].dim(2)),
        key_heads_(op[kKey].dim(2)),
        key_size_(op[kState].dim(2)),
        value_size_(op[kState].dim(3)),
        decay_size_(op[kDecay] ? op[kDecay].dim(3) : 0),
        tokens_(op[kQuery].dim(0) * length_),
        scale_(op.real("scale")),
        shows_updates_(op.flag("shows_updates")) {}

  int64_t decay_count() const { return tokens_ * heads_ * decay_size_; }
  // Three products with the state for each token and head.
  int64_t flops() const { return 6 * tokens_ * heads_ * key_size_ * value_size_; }

  void operator()(const Call& call) const {
    check_offsets(call.in<int32_t>(kOffsets));
    auto* factors = reinterpret_cast<float*>(call.scratch);
    if (decay_size_ > 0) {
      call.threads.for_ranges(decay_count(), kExpCost, [&](int64_t begin, int64_t end) {
        kernels<ElementwiseKernels>().activate({Activation::Kind::exp}, call.in(kDecay) + begin,
                                               factors + begin, end - begin);
      });
    }
    const int64_t tasks = sequences_ * heads_;
    call.threads.for_ranges(tasks, flops() / 2 / tasks, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) run_head(call, factors, task / heads_, task % heads_);
    });
  }

 private:
  void check_offsets(const int32_t* offsets) const {
    if (offsets == nullptr) return;
    if (offsets[0] != 0 || offsets[sequences_] != tokens_ ||
        !std::is_sorted(offsets, offsets + sequences_ + 1))
      fail("the offsets of the sequences must rise from 0 to ", tokens_);
  }

  void run_head(const Call& call, const float* factors, int64_t sequence, int64_t head) const {
    const auto* offsets = call.in<int32_t>(kOffsets);
    const int64_t first = offsets ? offsets[sequence] : sequence * length_;
    const int64_t tokens = offsets ? offsets[sequence + 1] - first : length_;
    const int64_t state_size = key_size_ * value_size_, state = (sequence * heads_ + head) * state_size;
    if (tokens == 0) {
      std::memmove(call.out() + state, call.in(kState) + state, state_size * sizeof(float));
      return;
    }
    // This head's rows of a tensor [tokens, count, size], which may be absent.
    const auto rows = [&]<class T>(T* data, int64_t count, int64_t size) -> HeadRecurrence::Rows<T> {
      return {data ? data + (first * count + head * count / heads_) * size : nullptr, count * size};
    };
    const int64_t output_heads = std::max(query_heads_, heads_);
    kernels<LinearAttentionKernels>().run_head({
        .state = call.in(kState) + state,
        .last_state = call.out() + state,
        .queries = rows(call.in(kQuery), query_heads_, key_size_),
        .key = rows(call.in(kKey), key_heads_, key_size_),
        .value = rows(call.in(kValue), heads_, value_size_),
        .decay = rows(decay_size_ > 0 ? factors : &kNoDecay, heads_, decay_size_),
        .decay_step = decay_size_ > 1 ? 1 : 0,
        .beta = rows(call.in(kBeta), heads_, 1),
        .outputs = rows(call.out(1), output_heads, value_size_),
        .updates = rows(shows_updates_ ? call.out(2) : nullptr, heads_, value_size_),
        .tokens = tokens,
        .key_size = key_size_,
        .value_size = value_size_,
        .readers = output_heads / heads_,
        .scale = scale_,
        .scratch = reinterpret_cast<float*>(thread_scratch(key_size_ * kStripColumns * sizeof(float))),
    });
  }

  int64_t sequences_, length_, heads_, query_heads_, key_heads_, key_size_, value_size_, decay_size_, tokens_;
  float scale_;
  bool shows_updates_;
};

Step linear_attention(const Op& op) {
  const Recurrence recurrence(op);
  return {.run = recurrence,
          .scratch_bytes = recurrence.decay_count() * sizeof(float),
          .overwrite = 1U << kState,
          .flops = recurrence.flops()};
}

const Steps kSteps{{&mil::linear_attention, linear_attention}};

}  // namespace
}  // namespace coreml_ep::cpu
