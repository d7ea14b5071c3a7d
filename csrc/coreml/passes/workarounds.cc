// Workarounds for single ops that Core ML refuses, computes wrongly or runs slowly.
// The rule numbers are those of docs/coreml-rules.md.
#include <cmath>
#include <unordered_set>

#include "coreml/guard.h"
#include "mil/ops/convolution.h"
#include "mil/ops/linear.h"
#include "mil/ops/quantized.h"
#include "mil/ops/reduction.h"
#include "mil/ops/tensor.h"

namespace coreml_ep::coreml {
namespace {

constexpr int64_t kMaxLinearRank = 3;

// O15: floats only, and reflect and replicate only on the last two axes, by no more than their size.
bool is_legal_pad(const Op& op) {
  const Value x = op[0];
  if (!mil::is_float(x.dtype()) || x.rank() > kMaxRank) return false;
  if (op.text("mode") == "constant") return true;
  const Ints pad = op.ints("pad");
  for (int64_t i = 0; i < std::ssize(pad); ++i) {
    if (pad[i] > (i / 2 < x.rank() - 2 ? 0 : x.dim(i / 2))) return false;
  }
  return true;
}

Value pad_by_concat(Value x, int64_t axis, int64_t before, int64_t after, double fill) {
  const auto border = [&](int64_t size) {
    Shape shape = x.shape();
    shape[axis] = size;
    return mil::full(mil::like(x, fill), shape);
  };
  return mil::concat({border(before), x, border(after)}, axis);
}

Value pad_by_gather(Value x, int64_t axis, int64_t before, int64_t after, bool reflect) {
  const int64_t last = x.dim(axis) - 1;
  Ints sources = mil::iota(-before, last + 1 + after);
  for (int64_t& i : sources)
    i = reflect ? last - std::abs(last - std::abs(i)) : std::clamp<int64_t>(i, 0, last);
  return mil::gather(x, x.builder().ints(sources, DType::int32), axis);
}

Value pad_axis_by_axis(const Op& op, Value x) {
  const Ints pad = op.ints("pad");
  const std::string_view mode = op.text("mode");
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    const int64_t before = pad[2 * axis], after = pad[2 * axis + 1];
    if (before + after == 0) continue;
    x = mode == "constant" ? pad_by_concat(x, axis, before, after, op.param("constant_val").real)
                           : pad_by_gather(x, axis, before, after, mode == "reflect");
  }
  return x;
}

// O9: half of a tie is never a tie, so this does not depend on how the device breaks them.
Value round_to_even(Value x) {
  const Value nearest = mil::round(x);
  return mil::select(mil::equal(mil::abs(x - nearest), mil::like(x, 0.5)), mil::round(x * 0.5) * 2.0,
                     nearest);
}

// O26: the result's shape is inferred without the condition, so the smaller value gains the axes that only
// the condition has.
Value legal_select(Shape shape, Value condition, Value a, Value b) {
  const Shape values = mil::broadcast(a.shape(), b.shape());
  if (values == shape) return {};
  for (size_t i = 0; i < values.size(); ++i) {
    if (values[i] != 1) shape[shape.size() - values.size() + i] = 1;
  }
  Value& smaller = a.count() <= b.count() ? a : b;
  smaller = mil::broadcast_to(smaller, mil::broadcast(smaller.shape(), shape));
  return mil::select(condition, a, b);
}

bool is_all_twos(Value x) {
  return x.constant() && std::ranges::all_of(x.reals(), [](double element) { return element == 2; });
}

// O7. Unlike exp(y ln 2), these are exact for whole exponents.
Value power_of_two(Value twos, Value y) {
  return mil::is_float(y.dtype()) ? mil::pow(twos * 0.25, -y) : mil::abs(mil::pow(-twos, y));
}

// P4: the Neural Engine's own softplus falls to 0 above about 10.4.
Value stable_softplus(Value x) {
  // 1 + t would round most of a small t away, so there log(1 + t) is three terms of its series.
  constexpr double kSmall = 0.125;
  const Value t = mil::exp(-mil::abs(x)), series = t * (t * (t * (1.0 / 3) - 0.5) + 1.0);
  return mil::relu(x) + mil::select(mil::less(t, mil::like(t, kSmall)), series, mil::log(t + 1.0));
}

// P2: the parameters of an fp16 op are written in fp16.
bool has_slope_outside_fp16(const Op& op) {
  if (!is_any(op, mil::leaky_relu, mil::elu, mil::sigmoid_hard)) return false;
  const double slope = std::abs(op.real("alpha"));
  return slope > kLargestHalf || (slope > 0 && slope < kSmallestNormalHalf);
}

// S6: the weight and the bias must be constants.
Value legal_linear(Value x, Value weight, Value bias) {
  if (bias && (!bias.constant() || !is_weight(weight))) return legal_linear(x, weight, {}) + bias;
  Shape shape = x.shape();
  shape.back() = weight.dim(0);
  if (x.rank() > kMaxLinearRank || x.rank() == 1) x = mil::reshape(x, {x.count() / x.dim(-1), x.dim(-1)});
  return mil::reshape(is_weight(weight) ? mil::linear(x, weight, bias)
                                        : mil::matmul(x, weight, /*transpose_x=*/false, /*transpose_y=*/true),
                      shape);
}

// The constant that `add` applies to each row of `product`, if it is such a bias.
Value bias_of(const Op* add, Value product) {
  if (!add || !add->is(mil::add) || add->output().shape() != product.shape()) return {};
  const Value other = (*add)[(*add)[0] == product ? 1 : 0];
  const bool per_column =
      other.rank() > 0 && other.dim(-1) == other.count() && other.count() == product.dim(-1);
  return other.constant() && per_column ? other : Value();
}

// quantize and dequantize take no scalar data (T6), and a single scale only as a scalar (W8).
Value legal_conversion(const Op& op, Values in) {
  if (in[1].count() > 1) return emit_on_axis(op, in, mil::wrap_axis(op.integer("axis"), in[0].rank()))[0];
  if (in[0].rank() == 0) in[0] = mil::reshape(in[0], {1});
  in[1] = mil::reshape(in[1], {});
  if (in[2]) in[2] = mil::reshape(in[2], {});
  return mil::reshape(emit_on_axis(op, in, /*axis=*/0)[0], op.output().shape());
}

class Workarounds {
 public:
  explicit Workarounds(Opset opset) : opset_(opset) {}

  // Null for an op that is legal as it stands.
  Value rewrite(const Op& op, Operands in) {
    const bool half = op.output().dtype() == DType::fp16;
    if (absorbed_.contains(&op)) return in[op[0].constant() ? 1 : 0];
    if (op.is(mil::matmul)) return as_linear(op, in[0], in[1]);
    if (op.is(mil::linear)) return legal_linear(in[0], in[1], in[2]);
    if (is_any(op, mil::conv, mil::conv_transpose)) return legal_convolution(op, in, guard);
    if (op.is(mil::layer_norm)) return legal_layer_norm(op, in[0], in[1], in[2]);
    if (op.is(mil::rms_norm)) return legal_rms_norm(op, in[0], in[1]);
    if (half && has_slope_outside_fp16(op)) return mil::cast(mil::emit_in_fp32(op, in)[0], DType::fp16);
    if (op.is(mil::softplus) && half) return stable_softplus(in[0]);
    if (op.is(mil::select)) return legal_select(op.output().shape(), in[0], in[1], in[2]);
    if (op.is(mil::round)) return round_to_even(in[0]);
    if (op.is(mil::pow) && is_all_twos(in[0])) return power_of_two(in[0], in[1]);
    if (op.is(mil::pad) && !is_legal_pad(op)) return pad_axis_by_axis(op, in[0]);
    if (is_any(op, mil::quantize, mil::dequantize)) return legal_conversion(op, in);
    if (op.is(mil::constexpr_blockwise_shift_scale) && !stays_blockwise(in[0], in[1])) {
      return mil::affine_weight(in[0], in[1], in[2]);
    }
    if (op.is(mil::gather) && in[0].rank() == kMaxRank && in[1].rank() == 0) {  // O12
      return mil::reshape(mil::gather(in[0], mil::reshape(in[1], {1}), op.integer("axis")),
                          op.output().shape());
    }
    return {};
  }

  Guard guard{Fault::not_finite};

 private:
  // Blocks and 4-bit data need CoreML8. Where the older op takes no more room, it suits more devices.
  bool stays_blockwise(Value data, Value scale) const {
    if (opset_ == Opset::coreml7 || data.rank() > kMaxRank) return false;
    if (!mil::is_byte(data.dtype())) return true;
    for (int64_t axis = 0; axis < data.rank(); ++axis) {
      if (scale.dim(axis) > 1) return scale.dim(axis) != data.dim(axis) || scale.dim(axis) != scale.count();
    }
    return false;
  }

  // Core ML lays out a linear's weight ahead of time, and fuses its bias. O6 rules out integers.
  Value as_linear(const Op& op, Value x, Value y) {
    const bool in_rows = y.constant() || (is_weight(y) && op.flag("transpose_y"));
    if (!in_rows || y.rank() != 2 || !mil::is_float(y.dtype()) || op.flag("transpose_x")) return {};
    const Op* user = op.output().only_user();
    Value bias = bias_of(user, op.output());
    if (bias) {
      absorbed_.insert(user);
      bias = x.builder().constant({bias.dtype(), {bias.count()}}, bias.constant());
    }
    return legal_linear(x, op.flag("transpose_y") ? y : mil::transpose(y, {1, 0}), bias);
  }

  const Opset opset_;
  std::unordered_set<const Op*> absorbed_;  // additions that became a bias
};

}  // namespace

Program apply_workarounds(const Program& program, mil::Context& context, Opset opset) {
  Workarounds workarounds(opset);
  const auto rewrite = [&](const Op& op, Operands in) {
    const Value result = workarounds.rewrite(op, in);
    return result ? Values{result} : Values{};
  };
  return mil::rewrite(program, context,
                      {.op = rewrite, .finally = [&](mil::Builder& b) { workarounds.guard.add_output(b); }});
}

}  // namespace coreml_ep::coreml
