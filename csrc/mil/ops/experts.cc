#include "mil/ops/experts.h"

#include <cmath>
#include <cstring>

#include "mil/builder.h"
#include "mil/ops/elementwise.h"
#include "mil/ops/linear.h"
#include "mil/ops/quantized.h"
#include "mil/ops/tensor.h"

namespace coreml_ep::mil {
namespace {

const OpFamily kFamily{&experts};

constexpr size_t kUp = kFirstExpertWeight, kDown = kUp + 4;
constexpr size_t kScale = 1, kOffset = 2, kBias = 3;  // after a layer's weight
constexpr int64_t kBlockMultiple = 16;                // matmul_blockwise takes only such block sizes

ExpertActivation activation_of(const Op& op) {
  return static_cast<ExpertActivation>(op.integer("activation"));
}

// Each expert's rows become a constant of their own, which an engine can pack and free. The stack then keeps
// no bytes, so the weights are held once.
std::shared_ptr<const std::vector<ConstantRef>> unstacked(const ConstantRef& stack, int64_t count) {
  return stack->derived<std::vector<ConstantRef>>(Key("experts", count), [&] {
    const Bytes bytes = stack->bytes();
    const size_t size = stack->size() / count;
    auto parts = std::make_shared<std::vector<ConstantRef>>();
    for (int64_t i = 0; i < count; ++i) parts->push_back(Constant::copy_of(bytes.get() + i * size, size));
    stack->release([parts, size](std::byte* out) {
      for (size_t i = 0; i < parts->size(); ++i)
        std::memcpy(out + i * size, (*parts)[i]->bytes().get(), size);
    });
    return parts;
  });
}

using Share = std::function<Value(size_t operand)>;

Value apply_layer(const Op& op, size_t layer, const Share& share, Value x) {
  const auto own = [&](size_t operand) { return op[layer + operand] ? share(layer + operand) : Value(); };
  Value weight = own(0);
  if (const Value scale = own(kScale)) {
    if (weight.dim(1) / scale.dim(1) % kBlockMultiple == 0)
      return matmul_blockwise(x, weight, scale, own(kOffset), own(kBias), op.flag("round_x"));
    weight = constexpr_blockwise_shift_scale(weight, scale, own(kOffset));
  }
  const Value y = matmul(x, weight, /*transpose_x=*/false, /*transpose_y=*/true);
  return op[layer + kBias] ? y + own(kBias) : y;
}

Value swiglu(const Op& op, Value gate, Value linear) {
  const double limit = op.real("limit");
  if (std::isfinite(limit)) {
    gate = minimum(gate, like(gate, limit));
    linear = maximum(minimum(linear, like(gate, limit)), like(gate, -limit));
  }
  return gate * sigmoid(gate * op.real("alpha")) * (linear + op.real("beta"));
}

Value activate(const Op& op, Value x) {
  const int64_t width = x.dim(1);
  switch (activation_of(op)) {
    case ExpertActivation::relu:
      return relu(x);
    case ExpertActivation::gelu:
      return gelu(x, kGeluTanh);
    case ExpertActivation::silu:
      return silu(x);
    case ExpertActivation::swiglu_interleaved:
      return swiglu(op, slice(x, 1, 0, width, /*stride=*/2), slice(x, 1, 1, width, /*stride=*/2));
    case ExpertActivation::swiglu_halves:
      return swiglu(op, slice(x, 1, 0, width / 2), slice(x, 1, width / 2, width));
    case ExpertActivation::identity:
      break;
  }
  return x;
}

void check_layer(const Op& op, size_t layer, int64_t columns, int64_t depth) {
  const int64_t rows = op.integer("count") * columns;
  if (op[layer].shape() != Shape{rows, depth})
    fail("the experts' weights must be ", Shape{rows, depth}, ", but are ", op[layer].shape());
  for (size_t i = layer; i <= layer + kBias; ++i) {
    if (op[i] && (op[i].rank() < 1 || op[i].dim(0) != rows))
      fail("the experts' weights, scales and biases must have ", rows, " rows, unlike ", op[i].type());
  }
  if (op[layer + kScale] && !has_constant_weights(op)) fail("quantised experts must be constants");
}

}  // namespace

bool has_constant_weights(const Op& op) {
  return std::ranges::all_of(op.inputs.subspan(kUp), [](Value v) { return !v || v.constant(); });
}

Type expert_share(const Op& op, size_t operand) {
  Type type = op[operand].type();
  type.shape[0] /= op.integer("count");
  return type;
}

Value apply_expert(const Op& op, const Share& share, Value x) {
  return apply_layer(op, kDown, share, activate(op, apply_layer(op, kUp, share, x)));
}

Value apply_expert(const Op& op, int64_t expert, Value x) {
  const auto share = [&](size_t operand) {
    const Value stack = op[operand];
    const Type type = expert_share(op, operand);
    if (!stack.constant()) return slice(stack, 0, expert * type.shape[0], (expert + 1) * type.shape[0]);
    return x.builder().constant(type, (*unstacked(stack.constant(), op.integer("count")))[expert]);
  };
  return apply_expert(op, share, x);
}

namespace detail {

void experts_type(const Op& op, OutputTypes& out) {
  const Value x = op[0], chosen = op[1];
  if (x.rank() != 2 || !is_float(x.dtype()) || chosen.rank() != 2 || chosen.dtype() != DType::int32 ||
      chosen.dim(0) != x.dim(0) || op[kDown].rank() != 2 || op[kDown].count() == 0) {
    fail("cannot apply the experts ", chosen.type(), " of ", op[kDown].type(), " to ", x.type());
  }
  const bool gated = activation_of(op) >= ExpertActivation::swiglu_interleaved;
  const int64_t inner = op[kDown].dim(1);
  check_layer(op, kUp, gated ? 2 * inner : inner, x.dim(1));
  check_layer(op, kDown, x.dim(1), inner);
  out.add(x.dtype(), {x.dim(0), chosen.dim(1), x.dim(1)});
}

// A static program cannot skip work, so every expert runs on every row.
Values expand_experts(const Op& op) {
  const Value x = op[0];
  Values results;
  for (int64_t expert = 0; expert < op.integer("count"); ++expert)
    results.push_back(apply_expert(op, expert, x));
  const Value rows = op[1] * static_cast<double>(x.dim(0)) + unsqueeze(arange(x.builder(), x.dim(0)), 1);
  return {gather(concat(results, 0), rows, 0)};
}

}  // namespace detail
}  // namespace coreml_ep::mil
