// Joins what follows a narrow product to it: a bias of integers, the conversion to floats, a scale, a
// bias, a residual, an activation and the next quantisation, in this order, and then an addition of bytes.
#include <ranges>

#include "cpu/ops/lowp_product.h"
#include "cpu/passes/passes.h"
#include "cpu/steps/elementwise/activation.h"
#include "cpu/steps/elementwise/quantization.h"
#include "mil/ops/elementwise.h"
#include "mil/ops/quantized.h"
#include "mil/ops/tensor.h"

namespace coreml_ep::cpu {
namespace {

bool join_operand(const Op& op, Value other, NarrowProduct& p) {
  const bool by_column = other.count() == p.columns() && (other.rank() == 0 || other.dim(-1) == p.columns());
  Value* place = nullptr;
  if (other.dtype() == DType::int32) {
    if (op.is(mil::add) && by_column) place = &p.sum_bias;
  } else if (op.is(mil::mul)) {
    if (!p.bias && !p.residual && (by_column || other.count() == 1)) place = &p.scale;
  } else if (by_column && !p.bias) {
    place = &p.bias;
  } else if (other.count() == op.output().count()) {
    place = &p.residual;
  }
  if (!place || *place) return false;
  *place = other;
  return true;
}

// Puts `op`, the only user of the product's `result`, into the epilogue if there is a place for it.
bool join(const Op& op, Value result, NarrowProduct& p) {
  if (op.output().count() != result.count()) return false;
  if (op.is(mil::reshape)) return true;
  if (op.is(mil::cast)) return result.dtype() == DType::int32 && op.output().dtype() == DType::fp32;
  if (const auto output = op.is(mil::quantize) ? affine_of(op) : std::nullopt) {
    if (p.x.dtype() == DType::fp32 || p.residual || !bounds_of(p.activation) || !(output->scale > 0))
      return false;
    p.output = *output;
    return true;
  }
  if (p.activation.kind != Activation::Kind::none || mil::is_byte(result.dtype())) return false;
  if (op.is(mil::add) || op.is(mil::mul)) return join_operand(op, op[op[0] == result ? 1 : 0], p);
  const auto activation = activation_of(op);
  if (activation) p.activation = *activation;
  return activation.has_value();
}

// Returns the quantisation of the sum of `bytes` and another quantised tensor, if that can join too.
Op* join_addition(Value bytes, NarrowProduct& p) {
  const Op* real = bytes.only_user();
  const auto steps = real && real->is(mil::dequantize) ? affine_of(*real) : std::nullopt;
  const Op* sum = steps && steps->zero_point == p.output.zero_point ? real->output().only_user() : nullptr;
  if (!sum || !sum->is(mil::add) || (*sum)[0].shape() != (*sum)[1].shape()) return nullptr;
  const Op* other = (*sum)[(*sum)[0] == real->output() ? 1 : 0].from(mil::dequantize);
  Op* last = sum->output().only_user();
  if (!other || !affine_of(*other) || (*other)[0].dtype() != bytes.dtype()) return nullptr;
  if (!last || !last->is(mil::quantize) || !affine_of(*last) || last->output().dtype() != bytes.dtype())
    return nullptr;
  p.step = steps->scale;
  p.residual = (*other)[0];
  p.residual_scale = (*other)[1];
  p.residual_zero = (*other)[2];
  p.sum_scale = (*last)[1];
  p.sum_zero = (*last)[2];
  return last;
}

}  // namespace

void join_narrow_epilogues(mil::Program& program, mil::Context& /*context*/, const Settings& /*settings*/) {
  std::vector<Op*> products;
  std::ranges::copy_if(program.ops, std::back_inserter(products),
                       [](const Op* op) { return op->is(narrow_product); });
  // An op joins one product only: the later of two takes their sum, and the earlier stops before it.
  std::vector<bool> taken(products.empty() ? 0 : program.value_count());
  for (Op* product : products | std::views::reverse) {
    NarrowProduct p = NarrowProduct::of(*product);
    Op* last = product;
    while (Op* user = last->output().only_user()) {
      if (taken[user->output().id()] || !join(*user, last->output(), p)) break;
      taken[user->output().id()] = true;
      last = user;
    }
    if (last == product) continue;
    if (Op* sum = join_addition(last->output(), p)) last = sum;
    program.replace(*last, p.arguments());
    last->node = product->node;
  }
  if (!products.empty()) program.prune();
}

}  // namespace coreml_ep::cpu
