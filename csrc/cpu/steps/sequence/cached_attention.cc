// Attention to a KV cache, in time that follows the lengths in use. A prompt goes to the flash kernel. A few
// tokens go to the decoding kernel, and so do the queries that the flash kernel has no rule for: those that
// see no key, and those whose window stops at the end of a padded prompt.
#include <cmath>

#include "cpu/kernels/attention.h"
#include "cpu/machine/isa.h"
#include "cpu/ops/attention.h"
#include "cpu/steps/sequence/decode.h"
#include "cpu/steps/sequence/flash.h"
#include "cpu/steps/tensor/strided.h"
#include "mil/ops/kv_cache.h"

namespace coreml_ep::cpu {
namespace {

using enum mil::CachedAttention::Operand;
using Format = CacheRows::Format;

struct Cache {
  explicit Cache(Value cache)
      : capacity(cache.dim(2)),
        depth(mil::cache_depth(cache)),
        row_bytes(cache.dim(3) * static_cast<int64_t>(mil::size_of(cache.dtype()))),
        format(cache.dtype() == DType::fp32   ? Format::fp32
               : cache.dtype() == DType::fp16 ? Format::fp16
               : cache.dtype() == DType::int8 ? Format::int8
                                              : Format::int4) {}

  int64_t capacity, depth, row_bytes;
  Format format;
};

struct Problem {
  explicit Problem(const Op& op)
      : batch(op[kQuery].dim(0)),
        queries(op[kQuery].dim(1)),
        heads(op[kQuery].dim(2)),
        groups(op[kKeys].dim(1)),
        rows(op.integer("rows")),
        window(op.integer("window")),
        keys(op[kKeys]),
        values(op[kValues]),
        scale(op.real("scale")),
        softcap(op.real("softcap")),
        causal(op.flag("causal")),
        slides_on(op.flag("slides_on")) {
    if (!op[kBias]) return;
    const Ints strides = broadcast_strides(op[kBias].shape(), op[kBias].shape());
    bias = {0, strides[0], strides[1], strides[2], strides[3]};
  }

  // For `count` queries of each head, and sequences of up to `longest` keys.
  Decode decode(int64_t entries, int64_t count, int64_t longest) const {
    return {.key_heads = entries * groups,
            .queries = count * heads / groups,
            .depth = keys.depth,
            .value_depth = values.depth,
            .keys = window > 0 && causal ? std::min(longest, window + count - 1) : longest,
            .scale = scale,
            .softcap = softcap};
  }
  // The flash kernel reads fp32, so a narrow cache's rows are widened for it.
  int64_t wide_floats(const Cache& cache) const {
    return cache.format == Format::fp32 ? 0 : groups * rows * cache.depth;
  }

  int64_t batch, queries, heads, groups, rows, window;
  Cache keys, values;
  HeadStrides bias = {};
  float scale, softcap;
  bool causal, slides_on;
};

// A run's tensors, seen from one batch entry and one query on.
class Tensors final : public DecodeTensors {
 public:
  Tensors(const Problem& problem, const Call& call, int64_t entry = 0, int64_t row = 0)
      : p_(problem), call_(call), entry_(entry), row_(row) {}

  int64_t length(int64_t b) const { return std::clamp<int64_t>(call_.in<int32_t>(kLengths)[b], 0, p_.rows); }
  int64_t start(int64_t b) const { return call_.in<int32_t>(kStarts)[b]; }

  DecodeQuery query(int64_t key_head, int64_t index) const override {
    const int64_t share = p_.heads / p_.groups;
    return query_at(entry_ + key_head / p_.groups, row_ + index / share,
                    key_head % p_.groups * share + index % share);
  }
  CacheRows keys(int64_t key_head) const override { return rows_of(p_.keys, kKeys, kKeyScale, key_head); }
  CacheRows values(int64_t key_head) const override {
    return rows_of(p_.values, kValues, kValueScale, key_head);
  }

  DecodeQuery query_at(int64_t b, int64_t row, int64_t head) const {
    const int64_t position = start(b) + row, at = (b * p_.queries + row) * p_.heads + head;
    const int64_t own = p_.slides_on ? position : std::min(position, length(b) - 1);
    return {.query = call_.in(kQuery) + at * p_.keys.depth,
            .bias = call_.in(kBias) ? call_.in(kBias) + p_.bias.at(b, head, row) : nullptr,
            .bias_step = p_.bias.column,
            .first = p_.window > 0 ? std::max<int64_t>(own - p_.window + 1, 0) : 0,
            .end = p_.causal ? std::min(position + 1, length(b)) : length(b),
            .sink = call_.in(kSink) ? call_.in(kSink)[head] : -INFINITY,
            .out = call_.out() + at * p_.values.depth};
  }

 private:
  CacheRows rows_of(const Cache& cache, size_t operand, size_t scale, int64_t key_head) const {
    const int64_t head = entry_ * p_.groups + key_head;
    return {.data = call_.in<std::byte>(operand) + head * cache.capacity * cache.row_bytes,
            .stride = cache.row_bytes,
            .depth = cache.depth,
            .format = cache.format,
            .scale = call_.in(scale) ? call_.in(scale) + head % p_.groups * cache.depth : nullptr};
  }

  const Problem& p_;
  const Call& call_;
  int64_t entry_, row_;
};

// The queries from `begin` to `end` of entry b, each of which sees a key.
void attend_in_flash(const Problem& p, const Call& call, int64_t b, int64_t begin, int64_t end) {
  const Tensors tensors(p, call, b);
  const int64_t length = tensors.length(b), first = tensors.query_at(b, begin, 0).first;
  auto* ordinary_from = reinterpret_cast<int64_t*>(call.scratch);
  std::fill_n(ordinary_from, p.groups, length - first);

  float *wide_keys = reinterpret_cast<float*>(ordinary_from + p.groups),
        *wide_values = wide_keys + p.wide_floats(p.keys);
  const auto in_fp32 = [&](const CacheRows& rows, const float* wide, int64_t g) {
    if (rows.format != Format::fp32) return wide + g * p.rows * rows.depth;
    return reinterpret_cast<const float*>(rows.data) + first * rows.depth;
  };
  if (p.keys.format != Format::fp32 || p.values.format != Format::fp32) {
    call.threads.for_each(2 * p.groups, [&](int64_t i) {
      const CacheRows rows = i % 2 ? tensors.values(i / 2) : tensors.keys(i / 2);
      float* out = (i % 2 ? wide_values : wide_keys) + i / 2 * p.rows * rows.depth;
      if (rows.format != Format::fp32) kernels<DecodeKernels>().widen(rows, first, length - first, out);
    });
  }

  static constexpr float kKeep = 1;  // what is hidden counts for nothing, even a NaN
  const Flash flash{p.heads, end - begin, length - first, p.keys.depth, p.values.depth};
  flash.run(call.threads, [&](int64_t head, int64_t row) -> AttentionBlock {
    const DecodeQuery query = tensors.query_at(b, begin + row, head);
    const int64_t g = head / (p.heads / p.groups);
    return {.keys = length - first,
            .depth = p.keys.depth,
            .value_depth = p.values.depth,
            .query = query.query,
            .key = in_fp32(tensors.keys(g), wide_keys, g),
            .value = in_fp32(tensors.values(g), wide_values, g),
            .out = query.out,
            .query_stride = p.heads * p.keys.depth,
            .key_stride = p.keys.depth,
            .value_stride = p.values.depth,
            .out_stride = p.heads * p.values.depth,
            .mask = {query.bias ? query.bias + first * p.bias.column : nullptr, p.bias.row, p.bias.column},
            .keep = {&kKeep, 0, 0},
            .scale = p.scale,
            .last_key = (p.causal ? tensors.start(b) + begin + row : length) - first,
            .guarded = false,
            .ordinary_from = ordinary_from + g,
            .softcap = p.softcap,
            .sink = query.sink,
            .window = p.window,
            .blind_gives_zeros = true};
  });
}

void attend_to_prompt(const Problem& p, const Call& call, int64_t b) {
  const int64_t length = Tensors(p, call).length(b), start = Tensors(p, call).start(b);
  const auto clamped = [&](int64_t row) { return std::clamp<int64_t>(row, 0, p.queries); };
  const int64_t begin =
      length == 0 || (p.window > 0 && !p.causal) ? p.queries : clamped(p.causal ? -start : 0);
  const int64_t end = std::max(begin, p.window > 0 ? clamped(length - start) : p.queries);
  if (begin < end) attend_in_flash(p, call, b, begin, end);
  for (const auto& [from, to] : {std::pair(int64_t{0}, begin), std::pair(end, p.queries)}) {
    // With `keys` at 0 the keys are not cut into ranges, which would need scratch.
    if (from < to)
      p.decode(1, to - from, /*longest=*/0).run(Tensors(p, call, b, from), call.threads, nullptr);
  }
}

Step cached_attention(const Op& op) {
  const Problem p(op);
  const int64_t seen = p.decode(p.batch, p.queries, p.rows).keys;
  const int64_t flops = 2 * p.batch * p.heads * p.queries * seen * (p.keys.depth + p.values.depth);
  if (p.queries >= kFewQueries && p.keys.depth > 0) {
    const auto run = [=](const Call& call) {
      for (int64_t b = 0; b < p.batch; ++b) attend_to_prompt(p, call, b);
    };
    const size_t wide = (p.wide_floats(p.keys) + p.wide_floats(p.values)) * sizeof(float);
    return {.run = run, .scratch_bytes = p.groups * sizeof(int64_t) + wide, .flops = flops};
  }
  const auto run = [=](const Call& call) {
    const Tensors tensors(p, call);
    int64_t longest = 0;
    for (int64_t b = 0; b < p.batch; ++b) longest = std::max(longest, tensors.length(b));
    p.decode(p.batch, p.queries, longest).run(tensors, call.threads, call.scratch);
  };
  return {.run = run, .scratch_bytes = p.decode(p.batch, p.queries, p.rows).scratch_bytes(), .flops = flops};
}

const Steps kSteps{{&mil::cached_attention, cached_attention}};

}  // namespace
}  // namespace coreml_ep::cpu
