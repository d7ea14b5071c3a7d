// Recognises layer and RMS normalisation over the last axes, and then the scale and bias that follow them.
#include "mil/ops/reduction.h"
#include "mil/ops/tensor.h"
#include "mil/rules/match.h"

namespace coreml_ep::mil {
namespace {

// The op that makes `v`, if it is a mean over last axes that keeps them.
const Op* trailing_mean(Value v) {
  const Op* mean = v.from(reduce_mean);
  if (!mean || !mean->flag("keep_dims")) return nullptr;
  const std::span<const int64_t> axes = mean->param("axes").ints;
  return axes[0] + std::ssize(axes) == v.rank() ? mean : nullptr;
}

// The norm that equals x / sqrt(radicand), or null.
Value normalised(Value x, Value radicand) {
  const auto sum = peel(radicand, add);
  const Op* mean = sum && sum->number > 0 ? trailing_mean(sum->rest) : nullptr;
  const Op* square = mean ? (*mean)[0].from(mul) : nullptr;
  if (!square || (*square)[0] != x || (*square)[1] != x) return {};
  const Ints axes = mean->ints("axes");
  const Op* difference = x.from(sub);
  const Op* centre = difference ? trailing_mean((*difference)[1]) : nullptr;
  if (centre && (*centre)[0] == (*difference)[0] && centre->ints("axes") == axes) {
    return layer_norm((*centre)[0], {}, {}, axes, sum->number);
  }
  return rms_norm(x, {}, axes, sum->number);
}

Value square_root_of(Value v) {
  if (const Op* root = v.from(sqrt)) return (*root)[0];
  const Op* power = v.from(pow);
  return power && number((*power)[1]) == 0.5 && (*power)[0].shape() == v.shape() ? (*power)[0] : Value();
}

Value inverse_root_of(Value v) {
  if (const Op* root = v.from(rsqrt)) return (*root)[0];
  const Op* op = v.producer();
  if (op && op->is(pow) && number((*op)[1]) == -0.5 && (*op)[0].shape() == v.shape()) return (*op)[0];
  const bool inverse = op && op->is(real_div) && number((*op)[0]) == 1 && (*op)[1].shape() == v.shape();
  return inverse ? square_root_of((*op)[1]) : Value();
}

Value divided_by_root(const Op& op) {
  const Value radicand = square_root_of(op[1]);
  return radicand ? normalised(op[0], radicand) : Value();
}

Value times_inverse_root(const Op& op) {
  return either_order(op, [](Value x, Value factor) {
    const Value radicand = inverse_root_of(factor);
    return radicand ? normalised(x, radicand) : Value();
  });
}

// `parameter` in the shape that `norm` takes, if it is a constant with one value per normalised element.
Value as_parameter(Value parameter, const Op& norm) {
  const Shape shape = norm[0].shape().from(norm.param("axes").ints[0]);
  if (!parameter.constant() || parameter.rank() > norm[0].rank() || parameter.count() != product(shape))
    return {};
  const Shape last = with_rank(parameter, norm[0].rank()).shape().from(norm[0].rank() - shape.size());
  return last == shape ? reshape(parameter, shape) : Value();
}

// Makes the other operand of `op` the norm's operand at kIndex, if that and all later ones are absent.
template <size_t kIndex>
Value joined(const Op& op) {
  return either_order(op, [](Value y, Value parameter) {
    const Op* norm = y.from(layer_norm) ? y.producer() : y.from(rms_norm);
    if (!norm || norm->inputs.size() <= kIndex || (*norm)[kIndex] || norm->inputs.back()) return Value();
    Values inputs = std::span<const Value>(norm->inputs);
    inputs[kIndex] = as_parameter(parameter, *norm);
    if (!inputs[kIndex]) return Value();
    if (!inputs[1]) inputs[1] = full(like(y, 1), inputs[kIndex].shape());  // coremltools needs it with a bias
    return emit_like(*norm, inputs)[0];
  });
}

const Rules registered{{"norms", &real_div, divided_by_root},
                       {"norms", &mul, times_inverse_root},
                       {"norms", &mul, joined<1>},
                       {"norms", &add, joined<2>}};

}  // namespace
}  // namespace coreml_ep::mil
