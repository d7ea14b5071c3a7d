// Joins the ops that follow a product or a convolution to it, as its epilogue: a scale, a bias, a residual
// and an activation. Integer sums also take an int32 bias and the cast to floats before these, and after them
// a quantisation and then the addition of another quantised tensor.
#include <ranges>

#include "cpu/ops/product.h"
#include "cpu/ops/quantized.h"
#include "cpu/passes/passes.h"
#include "cpu/steps/elementwise/activation.h"
#include "mil/ops/elementwise.h"
#include "mil/ops/quantized.h"
#include "mil/ops/tensor.h"
#include "mil/weight_values.h"

namespace coreml_ep::cpu {
namespace {

// The place in the epilogue for `other`, which `op` adds to the result or multiplies it by; or null.
Value* place_for(const Op& op, Value other, Product& p) {
  // The fp32 kernels may start from the bias, and round a scale and a bias once. An exact sum would show it.
  if (!p.is(lowp_product) && mil::is_integral(p.weight)) return nullptr;
  const bool by_column = other.count() == p.columns() && (other.rank() == 0 || other.dim(-1) == p.columns());
  if (other.dtype() == DType::int32) return op.is(mil::add) && by_column ? &p.sum_bias : nullptr;
  if (op.is(mil::add)) {
    if (by_column && !p.bias) return &p.bias;
    return other.count() == op.output().count() ? &p.residual : nullptr;
  }
  if (p.bias || p.residual || (!by_column && other.count() != 1)) return nullptr;
  // They also scale each partial sum of a deep product. With both signs, an infinite scale would give NaN.
  return p.is(lowp_product) || mil::is_finite(other) ? &p.scale : nullptr;
}

// Puts `op`, the only user of the product's `result`, into the epilogue if there is a place for it.
bool join(const Op& op, Value result, Product& p) {
  if (op.output().count() != result.count()) return false;
  if (op.is(mil::reshape)) return true;
  if (op.is(mil::cast)) return result.dtype() == DType::int32 && op.output().dtype() == DType::fp32;
  if (const auto output = op.is(mil::quantize) ? affine_of(op) : std::nullopt) {
    if (p.x.dtype() == DType::fp32 || p.residual || !bounds_of(p.params.activation) || !(output->scale > 0))
      return false;
    p.params.output = *output;
    return true;
  }
  if (p.params.activation.kind != Activation::Kind::none || mil::is_byte(result.dtype())) return false;
  if (op.is(mil::add) || op.is(mil::mul)) {
    const Value other = op[op[0] == result ? 1 : 0];
    Value* place = place_for(op, other, p);
    if (!place || *place) return false;
    *place = other;
    return true;
  }
  const auto activation = activation_of(op);
  if (activation) p.params.activation = *activation;
  return activation.has_value();
}

// Joins quantize(dequantize(bytes) + dequantize(other)) if it follows. Returns its last op, or null.
Op* join_addition(Value bytes, Product& p) {
  const Op* real = bytes.only_user();
  const auto result = real && real->is(mil::dequantize) ? affine_of(*real) : std::nullopt;
  const Op* sum =
      result && result->zero_point == p.params.output.zero_point ? real->output().only_user() : nullptr;
  if (!sum || !sum->is(mil::add) || (*sum)[0].shape() != (*sum)[1].shape()) return nullptr;
  const Op* other = (*sum)[(*sum)[0] == real->output() ? 1 : 0].from(mil::dequantize);
  Op* last = sum->output().only_user();
  if (!other || !affine_of(*other) || (*other)[0].dtype() != bytes.dtype()) return nullptr;
  if (!last || !last->is(mil::quantize) || !affine_of(*last) || last->output().dtype() != bytes.dtype())
    return nullptr;
  p.residual = (*other)[0];
  p.params.addition = {*result, *affine_of(*other), *affine_of(*last)};
  return last;
}

// Returns the last op that joined, or null. `taken` marks them by their outputs.
Op* join_users(Product& p, std::vector<bool>& taken) {
  Op* last = nullptr;
  Value result = p.op->output();
  while (Op* user = result.only_user()) {
    if (taken[user->output().id()] || !join(*user, result, p)) break;
    result = user->output();
    taken[result.id()] = true;
    if (!user->is(mil::reshape)) last = user;  // a reshape at the end costs nothing as it is
  }
  Op* addition = join_addition(result, p);
  return addition ? addition : last;
}

}  // namespace

void join_epilogues(mil::Program& program, mil::Context&, const Settings&) {
  std::vector<bool> taken(program.value_count());
  bool changed = false;
  // Backwards, so that the later of two products takes their sum: the other one's result is there by then.
  for (const Op* op : program.ops | std::views::reverse) {
    std::optional<Product> product = product_of(*op);
    if (!product || (!product->is(lowp_product) && product->x.dtype() != DType::fp32)) continue;
    Op* last = join_users(*product, taken);
    if (!last) continue;
    program.replace(*last, product->arguments());
    last->node = op->node;
    changed = true;
  }
  if (changed) program.prune();
}

}  // namespace coreml_ep::cpu
