// The attention step, and the pass that lets it read and write through the transposes and slices around it.
#include "cpu/kernels/attention.h"

#include <bit>

#include "cpu/machine/isa.h"
#include "cpu/passes/passes.h"
#include "cpu/passes/views.h"
#include "cpu/steps/tensor/strided.h"
#include "mil/ops/linear.h"
#include "mil/ops/tensor.h"

namespace coreml_ep::cpu {
namespace {

// `layout` is a Layout. Only Program::replace makes one, so it needs no type rule.
constexpr mil::Def<Value(Value query, Value key, Value value, Value mask, Value keep, double scale,
                         bool causal, int64_t causal_offset, bool guarded, Ints layout)>
    strided_attention{"strided_attention",
                      "query key value mask? keep? scale causal causal_offset guarded layout",
                      {mil::Domain::floats, nullptr}};

// Where the elements of a [batch, head, row, column] tensor lie, in floats.
struct Strides {
  int64_t offset, batch, head, row, column;
  int64_t at(int64_t b, int64_t h, int64_t r) const { return offset + b * batch + h * head + r * row; }
};

struct Layout {
  int64_t batch, heads, groups, queries, keys, depth, value_depth;
  std::array<Strides, 6> tensors;  // the operands, then the result
};
using LayoutWords = std::array<int64_t, sizeof(Layout) / sizeof(int64_t)>;
constexpr size_t kMask = 3, kKeep = 4, kResult = 5;

Strides strides_from(const StridedCopy::View& view) {
  return {view.offset, view.strides[0], view.strides[1], view.strides[2], view.strides[3]};
}

Layout dense_layout(const Op& op) {
  const Shape &q = op[0].shape(), &v = op[2].shape();
  Layout layout{q[0], q[1], v[1], q[2], v[2], q[3], v[3], {}};
  for (size_t i = 0; i <= kResult; ++i) {
    const Value tensor = i == kResult ? op.output() : op[i];
    if (tensor) layout.tensors[i] = strides_from({0, broadcast_strides(tensor.shape(), tensor.shape())});
  }
  return layout;
}

Step attend(const Op& op, const Layout& l, bool guarded) {
  const int64_t results = l.batch * l.heads * l.queries * l.value_depth;
  if (l.keys == 0) return {[=](const Call& call) { std::fill_n(call.out(), results, 0.0F); }};
  const AttentionKernels& kernel = kernels<AttentionKernels>();
  const int64_t vectors = mil::ceil_div(l.queries, kernel.lanes),
                blocks = mil::ceil_div(l.queries, kernel.most_queries);
  const int64_t last_key = op.flag("causal") ? std::min(op.integer("causal_offset"), l.keys) : l.keys;
  const int64_t tasks = l.batch * l.heads * blocks,
                flops = 2 * l.batch * l.heads * l.queries * l.keys * (l.depth + l.value_depth);
  const size_t scratch =
      (l.depth + l.value_depth + 2 * AttentionKernels::kKeys) * kernel.most_queries * sizeof(float);
  const auto run = [=, &kernel, scale = op.real("scale")](const Call& call) {
    auto* ordinary_from = reinterpret_cast<int64_t*>(call.scratch);
    std::fill_n(ordinary_from, l.batch * l.groups, l.keys);
    const auto task = [&](int64_t i) {
      static constexpr float kZero = 0;
      const auto& [q, k, v, m, keep, out] = l.tensors;
      const int64_t block = i % blocks, h = i / blocks % l.heads, b = i / blocks / l.heads,
                    g = h / (l.heads / l.groups);
      const int64_t row = vectors * block / blocks * kernel.lanes;
      const int64_t end = std::min(l.queries, vectors * (block + 1) / blocks * kernel.lanes);
      const bool flat = l.depth == 0;  // every score is 0
      const auto mask_at = [&](size_t operand, const Strides& s) {
        return AttentionMask{call.in(operand) ? call.in(operand) + s.at(b, h, row) : nullptr, s.row,
                             s.column};
      };
      kernel.attend({.queries = end - row,
                     .keys = l.keys,
                     .depth = flat ? 1 : l.depth,
                     .value_depth = l.value_depth,
                     .query = flat ? &kZero : call.in(0) + q.at(b, h, row),
                     .key = flat ? &kZero : call.in(1) + k.at(b, g, 0),
                     .value = call.in(2) + v.at(b, g, 0),
                     .out = call.out() + out.at(b, h, row),
                     .query_stride = flat ? 0 : q.row,
                     .key_stride = flat ? 0 : k.row,
                     .value_stride = v.row,
                     .out_stride = out.row,
                     .mask = mask_at(kMask, m),
                     .keep = mask_at(kKeep, keep),
                     .scale = scale,
                     .last_key = last_key + row,
                     .guarded = guarded,
                     .ordinary_from = ordinary_from + b * l.groups + g},
                    reinterpret_cast<float*>(thread_scratch(scratch)));
    };
    constexpr int64_t kWorthATask = 1 << 18;
    if (flops / tasks >= kWorthATask) return call.threads.for_each(tasks, task);
    call.threads.for_ranges(tasks, flops / tasks + 2048, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) task(i);
    });
  };
  return {.run = run, .scratch_bytes = l.batch * l.groups * sizeof(int64_t), .flops = flops};
}

Step plain(const Op& op) { return attend(op, dense_layout(op), op.is(mil::guarded_attention)); }

Step strided(const Op& op) {
  LayoutWords words;
  std::ranges::copy(op.param("layout").ints, words.begin());
  return attend(op, std::bit_cast<Layout>(words), op.flag("guarded"));
}

// The transpose that alone reads `op`'s result and leaves its rows dense.
Op* transposing_user(const Op& op) {
  Op* user = op.output().only_user();
  return user && user->is(mil::transpose) && user->ints("perm").back() == 3 ? user : nullptr;
}

const Steps registered{
    {&mil::attention, plain}, {&mil::guarded_attention, plain}, {&strided_attention, strided}};

}  // namespace

void read_through_views(mil::Program& program, mil::Context&, const Settings&) {
  bool changed = false;
  for (Op* op : program.ops) {
    if (!op->is(mil::attention) && !op->is(mil::guarded_attention)) continue;
    Layout layout = dense_layout(*op);
    Values inputs = std::span<const Value>(op->inputs);
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (!inputs[i] || inputs[i].count() == 0) continue;
      const auto [source, view] = trace_view(inputs[i]);
      const int64_t step = view.strides[3];
      if (step != 1 && inputs[i].dim(3) != 1 && (i < kMask || step != 0)) continue;
      inputs[i] = source;
      layout.tensors[i] = strides_from(view);
    }
    Op* last = op;
    if (Op* user = transposing_user(*op)) {
      const Ints perm = mil::inverse_of(user->ints("perm"));
      layout.tensors[kResult] =
          strides_from({0, mil::permute(mil::strides_of(user->output().shape()), perm)});
      user->node = op->node;
      last = user;
    }
    const auto words = std::bit_cast<LayoutWords>(layout);
    program.replace(
        *last, strided_attention.with(inputs[0], inputs[1], inputs[2], inputs[kMask], inputs[kKeep],
                                      op->real("scale"), op->flag("causal"), op->integer("causal_offset"),
                                      op->is(mil::guarded_attention), std::span<const int64_t>(words)));
    changed = true;
  }
  if (changed) program.prune();
}

}  // namespace coreml_ep::cpu
