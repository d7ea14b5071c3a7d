#include "cpu/ops/attention.h"

#include "mil/ops/linear.h"
#include "mil/ops/tensor.h"

namespace coreml_ep::cpu {

StridedAttention dense_attention(const Op& op) {
  const Shape &q = op[0].shape(), &v = op[2].shape();
  const bool guarded = op.is(mil::guarded_attention);
  StridedAttention a{q[0], q[1], v[1], q[2], v[2], q[3], v[3], op.real("scale"), guarded};
  a.last_key = op.flag("causal") ? std::min(op.integer("causal_offset"), a.keys) : a.keys;
  for (size_t i = 0; i < a.tensors.size(); ++i) {
    const Value x = i == a.kResult ? op.output() : op[i];
    if (!x) continue;
    Ints strides = mil::strides_of(x.shape());
    for (int64_t axis = 0; axis < 4; ++axis) strides[axis] *= x.dim(axis) != 1;  // masks broadcast
    a.tensors[i] = {0, strides[0], strides[1], strides[2], strides[3]};
  }
  return a;
}

}  // namespace coreml_ep::cpu
