// With Precision=BFloat16, products and convolutions with constant weights round both operands to bf16.
// Their sums, and everything between them, stay in fp32.
#include "cpu/ops/product.h"
#include "cpu/passes/passes.h"
#include "mil/ops/elementwise.h"
#include "mil/ops/tensor.h"

namespace coreml_ep::cpu {
namespace {

// A shorter sum gains nothing, and is often arithmetic on coordinates, which 8 bits of precision would ruin.
constexpr int64_t kMinDepth = 16;

// An odd depth would end in half a word, whose other half belongs to the next row.
bool suits(int64_t depth) { return depth >= kMinDepth && depth % 2 == 0; }

Values rewritten(const Op& op, std::span<const Value> in) {
  const std::optional<Product> p = product_of(op);
  if (!p || !in[kWeight].constant() || in[kWeight].dtype() != DType::fp32) return {};
  Product lowp{.def = &lowp_product, .x = in[kInput], .weight = in[kWeight]};
  if (p->is(conv_last) && suits(p->weight.dim(1))) {
    lowp.params = p->params;
    lowp.weight = filter_matrices(lowp.weight, lowp.params.groups);
  } else if (p->is(fused_matmul) && !p->params.transpose_x && p->weight.rank() == 2 && suits(p->depth())) {
    if (p->params.transpose_weight) lowp.weight = mil::transpose(lowp.weight, {1, 0});
  } else {
    return {};
  }
  return {p->bias ? lowp.emit() + in[kBias] : lowp.emit()};
}

}  // namespace

void use_bfloat16(mil::Program& program, mil::Context& context, const Settings& settings) {
  if (settings.bfloat16) program = mil::rewrite(program, context, {rewritten});
}

}  // namespace coreml_ep::cpu
