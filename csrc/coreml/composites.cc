// Replaces each op that MIL lacks by its expansion, and computes ops on empty operands at once.
#include "coreml/passes.h"
#include "mil/ops/linear.h"
#include "mil/ops/reduction.h"
#include "mil/ops/tensor.h"

namespace coreml_ep::coreml {
namespace {

bool is_composite(const Op* op) { return op->def->expand && !op->is(mil::rms_norm); }

// The result of an op that has elements although an operand has none.
Value without_empty_operands(const Op& op, Operands in) {
  const Shape& shape = op.output().shape();
  if (op.is(mil::pad)) return mil::full(mil::like(in[0], op.param("constant_val").real), shape);
  if (op.is(mil::matmul)) return mil::full(mil::like(in[0], 0), shape);
  mil::fail("Core ML has no empty tensors, and an operand of ", op.def->name, " is empty.");
}

Values expand(const Op& op, Operands in) {
  if (is_composite(&op)) return mil::expand_like(op, in);
  if (std::ranges::any_of(in, [](Value x) { return x && x.count() == 0; })) {
    return {without_empty_operands(op, in)};
  }
  return {};
}

}  // namespace

Program expand_composites(const Program& program, mil::Context& context) {
  Program expanded = mil::rewrite(program, context, {expand});
  while (std::ranges::any_of(expanded.ops, is_composite))
    expanded = mil::rewrite(expanded, context, {expand});
  return expanded;
}

}  // namespace coreml_ep::coreml
