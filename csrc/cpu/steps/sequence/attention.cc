// Cuts flash attention into tasks: one head and a block of its queries each.
#include "cpu/ops/attention.h"

#include "cpu/kernels/attention.h"
#include "cpu/machine/isa.h"
#include "mil/ops/linear.h"

namespace coreml_ep::cpu {
namespace {

Step attend(const Op& op) {
  const auto a = op.is(strided_attention) ? op.record<StridedAttention>() : dense_attention(op);
  const int64_t results = a.batch * a.heads * a.queries * a.value_depth;
  if (a.keys == 0) return {[=](const Call& call) { std::fill_n(call.out(), results, 0.0F); }};
  const AttentionKernels& kernel = kernels<AttentionKernels>();
  const int64_t vectors = mil::ceil_div(a.queries, kernel.lanes),
                blocks = mil::ceil_div(a.queries, kernel.most_queries);
  const int64_t tasks = a.batch * a.heads * blocks,
                flops = 2 * a.batch * a.heads * a.queries * a.keys * (a.depth + a.value_depth);
  const size_t scratch =
      (a.depth + a.value_depth + 2 * AttentionKernels::kKeys) * kernel.most_queries * sizeof(float);
  const bool ragged = op.is(strided_attention) && op.inputs.back();
  const auto run = [=, &kernel, last = op.inputs.size() - 1](const Call& call) {
    const auto keys_of = [&](int64_t b) {
      return ragged ? std::clamp<int64_t>(call.in<int32_t>(last)[b], 1, a.keys) : a.keys;
    };
    auto* ordinary_from = reinterpret_cast<int64_t*>(call.scratch);
    for (int64_t b = 0; b < a.batch; ++b) std::fill_n(ordinary_from + b * a.groups, a.groups, keys_of(b));
    const auto task = [&](int64_t i) {
      static constexpr float kZero = 0;
      const auto& [q, k, v, m, keep, out] = a.tensors;
      const int64_t block = i % blocks, h = i / blocks % a.heads, b = i / blocks / a.heads,
                    g = h / (a.heads / a.groups);
      const int64_t row = vectors * block / blocks * kernel.lanes;
      const int64_t end = std::min(a.queries, vectors * (block + 1) / blocks * kernel.lanes);
      const bool flat = a.depth == 0;  // every score is 0
      const auto mask_at = [&](size_t operand, const HeadStrides& s) {
        return AttentionMask{call.in(operand) ? call.in(operand) + s.at(b, h, row) : nullptr, s.row,
                             s.column};
      };
      kernel.attend({.queries = end - row,
                     .keys = keys_of(b),
                     .depth = flat ? 1 : a.depth,
                     .value_depth = a.value_depth,
                     .query = flat ? &kZero : call.in(0) + q.at(b, h, row),
                     .key = flat ? &kZero : call.in(1) + k.at(b, g, 0),
                     .value = call.in(2) + v.at(b, g, 0),
                     .out = call.out() + out.at(b, h, row),
                     .query_stride = flat ? 0 : q.row,
                     .key_stride = flat ? 0 : k.row,
                     .value_stride = v.row,
                     .out_stride = out.row,
                     .mask = mask_at(a.kMask, m),
                     .keep = mask_at(a.kKeep, keep),
                     .scale = a.scale,
                     .last_key = a.last_key + row,
                     .guarded = a.guarded,
                     .ordinary_from = ordinary_from + b * a.groups + g},
                    reinterpret_cast<float*>(thread_scratch(scratch)));
    };
    constexpr int64_t kWorthATask = 1 << 18;
    if (flops / tasks >= kWorthATask) return call.threads.for_each(tasks, task);
    call.threads.for_ranges(tasks, flops / tasks + 2048, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) task(i);
    });
  };
  return {.run = run, .scratch_bytes = a.batch * a.groups * sizeof(int64_t), .flops = flops};
}

const Steps registered{
    {&mil::attention, attend}, {&mil::guarded_attention, attend}, {&strided_attention, attend}};

}  // namespace
}  // namespace coreml_ep::cpu
