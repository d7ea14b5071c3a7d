// A few rows times a large, computed and transposed matrix, as in a similarity search, would spend their time
// packing that matrix. With the operands swapped it is read in place, and only the few rows are packed.
#include "cpu/passes/passes.h"
#include "cpu/step.h"
#include "mil/ops/linear.h"
#include "mil/ops/tensor.h"

namespace coreml_ep::cpu {
namespace {

bool is_lopsided(const Op* op) {
  constexpr int64_t kFewRows = 32, kLargeMatrix = 32 << 10;
  if (!op->is(mil::matmul) || !op->flag("transpose_y")) return false;
  const Value x = (*op)[0], y = (*op)[1];
  const int64_t rows = op->output().dim(-2), columns = y.dim(-2);
  if (y.constant() || x.dtype() != DType::fp32 || columns * y.dim(-1) < kLargeMatrix) return false;
  const int64_t uses = op->output().count() / (y.count() / y.dim(-1));  // of each element of y
  return uses <= kFewRows && columns >= 8 * rows;
}

}  // namespace

void swap_operands(mil::Program& program, mil::Context& context, const Settings&) {
  if (std::ranges::none_of(program.ops, is_lopsided)) return;
  const auto swap = [](const Op& op, std::span<const Value> in) -> Values {
    if (!is_lopsided(&op)) return {};
    return {mil::move_axis(
        mil::matmul(in[1], in[0], /*transpose_x=*/false, /*transpose_y=*/!op.flag("transpose_x")), -1, -2)};
  };
  program = mil::rewrite(program, context, {swap});
}

}  // namespace coreml_ep::cpu
