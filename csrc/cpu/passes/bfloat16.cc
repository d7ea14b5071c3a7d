// With Precision=BFloat16, products and convolutions with constant weights round both operands to bf16.
// Their sums, and everything between them, stay in fp32.
#include "cpu/ops/channels_last.h"
#include "cpu/ops/lowp_product.h"
#include "cpu/passes/passes.h"
#include "mil/ops/elementwise.h"
#include "mil/ops/linear.h"
#include "mil/ops/tensor.h"

namespace coreml_ep::cpu {
namespace {

using Inputs = std::span<const Value>;

// A shorter sum gains nothing, and is often arithmetic on coordinates, which 8 bits of precision would ruin.
constexpr int64_t kMinDepth = 16;

// An odd depth would end in half a word, whose other half belongs to the next row.
bool suits(int64_t depth) { return depth >= kMinDepth && depth % 2 == 0; }

Value biased(const NarrowProduct& product, Value bias) {
  const Value y = mil::emit(product.arguments())[0];
  return bias ? y + bias : y;
}

Value rewritten(const Op& op, Inputs in) {
  if (in.size() < 2 || !in[1] || !in[1].constant() || in[1].dtype() != DType::fp32) return {};
  if (op.is(conv_last) && suits(in[1].dim(1))) {
    const int64_t groups = op.integer("groups");
    return biased({in[0],
                   filter_matrices(in[1], groups),
                   {},
                   {},
                   in[1].shape().from(2),
                   op.ints("strides"),
                   op.ints("pad"),
                   op.ints("dilations"),
                   groups},
                  in[kBias]);
  }
  const bool linear = op.is(mil::linear);
  if (!linear && (!op.is(mil::matmul) || op.flag("transpose_x"))) return {};
  if (in[1].rank() != 2 || !suits(in[0].dim(-1))) return {};
  const Value weight = linear || op.flag("transpose_y") ? mil::transpose(in[1], {1, 0}) : in[1];
  return biased({in[0], weight}, linear ? in[2] : Value());
}

}  // namespace

void use_bfloat16(mil::Program& program, mil::Context& context, const Settings& settings) {
  if (!settings.bfloat16) return;
  program = mil::rewrite(program, context, {[](const Op& op, Inputs in) {
                           const Value result = rewritten(op, in);
                           return result ? Values{result} : Values();
                         }});
}

}  // namespace coreml_ep::cpu
