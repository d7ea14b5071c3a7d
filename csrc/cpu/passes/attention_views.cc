// Lets attention read and write through the transposes and slices around it, and stop at the end of each
// sequence in a KV cache, so that none of these is copied.
#include "cpu/ops/attention.h"
#include "cpu/passes/passes.h"
#include "cpu/passes/views.h"
#include "mil/ops/kv_cache.h"
#include "mil/ops/linear.h"
#include "mil/ops/tensor.h"

namespace coreml_ep::cpu {

void read_through_views(mil::Program& program, mil::Context&, const Settings&) {
  bool changed = false;
  for (Op* op : program.ops) {
    if (!op->is(mil::attention) && !op->is(mil::guarded_attention)) continue;
    StridedAttention a = dense_attention(*op);
    const auto place = [&](size_t tensor, const StridedCopy::View& view) {
      a.tensors[tensor] = {view.offset, view.strides[0], view.strides[1], view.strides[2], view.strides[3]};
    };
    Values in = std::span<const Value>(op->inputs);
    const Op* cleared = in[a.kValue].from(mil::clear_tail);
    if (cleared) in[a.kValue] = (*cleared)[0];
    for (size_t i = 0; i < in.size(); ++i) {
      if (!in[i] || in[i].count() == 0) continue;
      const auto [source, view] = trace_view(in[i]);
      const int64_t step = view.strides[3];  // rows must be dense, but a mask's may broadcast
      if (step != 1 && in[i].dim(3) != 1 && (i < a.kMask || step != 0)) continue;
      in[i] = source;
      place(i, view);
    }
    Op* last = op;
    if (Op* user = op->output().only_user();
        user && user->is(mil::transpose) && user->ints("perm").back() == 3) {
      place(a.kResult,
            {0, mil::permute(mil::strides_of(user->output().shape()), mil::inverse_of(user->ints("perm")))});
      user->node = op->node;
      last = user;
    }
    program.replace(*last, strided_attention.with(in[0], in[1], in[2], in[3], in[4],
                                                  cleared ? (*cleared)[1] : Value(), a));
    changed = true;
  }
  if (changed) program.prune();
}

}  // namespace coreml_ep::cpu
