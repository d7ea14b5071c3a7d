#include "cpu/ops/attention.h"

#include "mil/ops/linear.h"

namespace coreml_ep::cpu {

StridedAttention dense_attention(const Op& op) {
  const Shape &q = op[0].shape(), &v = op[2].shape();
  const int64_t last_key = op.flag("causal") ? std::min(op.integer("causal_offset"), v[2]) : v[2];
  StridedAttention a{q[0],
                     q[1],
                     v[1],
                     q[2],
                     v[2],
                     q[3],
                     v[3],
                     last_key,
                     {},
                     op.real("scale"),
                     op.is(mil::guarded_attention)};
  for (size_t i = 0; i < a.tensors.size(); ++i) {
    const Value x = i == a.kResult ? op.output() : op[i];
    if (!x) continue;
    const auto stride = [&](size_t axis) {
      return x.dim(axis) == 1 ? 0 : mil::product(x.shape().from(axis + 1));
    };
    a.tensors[i] = {0, stride(0), stride(1), stride(2), stride(3)};
  }
  return a;
}

}  // namespace coreml_ep::cpu
