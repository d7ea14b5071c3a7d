// Turns products of quantised tensors into ops that work on their integers, whether the model says so with
// integer operators or by dequantising the operands of a float one.
#include "cpu/ops/channels_last.h"
#include "cpu/ops/quantized.h"
#include "cpu/passes/passes.h"
#include "mil/ops/convolution.h"
#include "mil/ops/elementwise.h"
#include "mil/ops/linear.h"
#include "mil/ops/quantized.h"
#include "mil/ops/tensor.h"

namespace coreml_ep::cpu {
namespace {

using Inputs = std::span<const Value>;

constexpr int64_t kMaxDepth = 1 << 15;  // products of 8-bit differences that always fit an int32

struct Quantized {
  Value data, scale, zero_point;  // the last two are scalars, or vectors by output channel
};

Value flat(Value parameter) {
  if (!parameter) return {};
  return mil::reshape(parameter, parameter.count() == 1 ? Shape{} : Shape{parameter.count()});
}

bool only_moves(const Op* op) { return op && (op->is(mil::transpose) || op->is(mil::reshape)); }

const Op* source_of(Value x) {
  while (only_moves(x.producer())) x = (*x.producer())[0];
  return x.producer();
}

bool is_dequantized(Value x) {
  const Op* source = source_of(x);
  return source && source->is(mil::dequantize) && affine_of(*source);
}

// For a value that is_dequantized.
Quantized bytes_of(Value x) {
  const Op& op = *x.producer();
  if (op.is(mil::dequantize)) return {op[0], flat(op[1]), flat(op[2])};
  Quantized inner = bytes_of(op[0]);
  inner.data = mil::emit_like(op, {&inner.data, 1})[0];
  return inner;
}

// The op that decodes `x` from constants, or null.
const Op* compressed(Value x) {
  const Op* op = x.from(mil::constexpr_blockwise_shift_scale);
  return op && std::ranges::all_of(op->inputs, [](Value v) { return !v || v.constant(); }) ? op : nullptr;
}

// An 8-bit operand whose scale varies along `axis` at most.
std::optional<Quantized> weight_of(Value x, int64_t axis) {
  if (is_dequantized(x)) return bytes_of(x);
  const Op* op = compressed(x);
  if (!op) return std::nullopt;
  const Value data = (*op)[0], scale = (*op)[1], offset = (*op)[2];
  const bool by_channel = scale.count() == scale.dim(axis) && scale.count() == data.dim(axis);
  if (!mil::is_byte(data.dtype()) || (offset && offset.dtype() != data.dtype())) return std::nullopt;
  if (scale.count() != 1 && !by_channel) return std::nullopt;
  return Quantized{data, flat(scale), flat(offset)};
}

Value scaled(Value sums, const Quantized& x, const Quantized& weight) {
  return mil::cast(sums, DType::fp32) * (x.scale * weight.scale);
}

// lowp_product takes one zero point for x, one for each column of y, and no broadcasting but of a single y.
std::optional<Product> as_product(Value x, Value y, Value x_zero, Value y_zero) {
  if (x.count() == 0 || y.count() == 0 || (x_zero && x_zero.count() > 1) || y.rank() > x.rank()) return {};
  if (y_zero && y_zero.count() > 1 && y_zero.count() != y_zero.dim(-1)) return {};
  const int64_t matrices = y.count() / y.dim(-1) / y.dim(-2);
  if (matrices > 1 && x.shape().first(x.rank() - 2) != y.shape().first(y.rank() - 2)) return {};
  return Product{.def = &lowp_product,
                 .x = x,
                 .weight = y,
                 .weight_zero = y_zero,
                 .x_zero = x_zero,
                 .params = {.groups = matrices}};
}

// The sums, with channels last. `op` has the parameters of a convolution.
Value convolve(const Op& op, Value x, Value weight, Value x_zero, Value weight_zero) {
  const Shape kernel = weight.shape().from(2);
  const int64_t groups = op.integer("groups");
  const bool depthwise = weight.dim(0) == groups && weight.dim(1) == 1;
  const Value matrices = depthwise
                             ? mil::transpose(mil::reshape(weight, {groups, mil::product(kernel)}), {1, 0})
                             : filter_matrices(weight, groups);
  Product p{.def = &lowp_product,
            .x = to_channels_last(x),
            .weight = matrices,
            .weight_zero = weight_zero,
            .x_zero = x_zero};
  p.params = {.window = window_over(p.x, kernel, sliding_of(op)), .groups = groups};
  return p.emit();
}

Value quantized_conv(const Op& op, Inputs in) {
  const Value sums = convolve(op, in[0], in[1], in[2], in[3]);
  const Value steps = mil::cast(in[4] ? sums + in[4] : sums, DType::fp32) * in[5];
  return to_channels_first(mil::quantize(steps, like(steps, 1), in[6], /*axis=*/0, in[6].dtype()));
}

Value dequantized_conv(const Op& op, Inputs in) {
  const auto weight = is_dequantized(in[0]) ? weight_of(in[1], 0) : std::nullopt;
  if (!weight || in[1].count() / in[1].dim(0) > kMaxDepth) return {};
  const Quantized x = bytes_of(in[0]);
  const Value y = scaled(convolve(op, x.data, weight->data, x.zero_point, weight->zero_point), x, *weight);
  return to_channels_first(in[2] ? y + in[2] : y);
}

Value swapped_if(bool wanted, Value x) { return x && wanted ? mil::move_axis(x, -1, -2) : x; }

Value dequantized_matmul(const Op& op, Inputs in) {
  const bool transposed = op.flag("transpose_y");
  const auto weight = is_dequantized(in[0]) ? weight_of(in[1], transposed ? -2 : -1) : std::nullopt;
  if (!weight || in[1].dim(transposed ? -1 : -2) > kMaxDepth) return {};
  const Quantized x = bytes_of(in[0]);
  const auto product = as_product(swapped_if(op.flag("transpose_x"), x.data),
                                  swapped_if(transposed, weight->data), x.zero_point, weight->zero_point);
  return product ? scaled(product->emit(), x, *weight) : Value();
}

// Floats times a compressed matrix, whose blocks lie along the summed axis.
Value compressed_matmul(const Op& op, Inputs in) {
  const Op* weight = compressed(in[1]);
  if (!weight || in[1].rank() != 2 || op.flag("transpose_x") || mil::is_float((*weight)[0].dtype()))
    return {};
  const bool turn = !op.flag("transpose_y");
  const Shape blocks{in[1].dim(turn ? 1 : 0), (*weight)[1].dim(turn ? 0 : 1)};
  const int64_t columns = (*weight)[1].count() / blocks[1];
  if ((columns != 1 && columns != blocks[0]) || in[0].dim(-1) / blocks[1] % 8 != 0) return {};
  const auto by_row = [&](Value parameter) {
    if (!parameter) return parameter;
    return mil::broadcast_to(swapped_if(turn, mil::cast(parameter, DType::fp32)), blocks);
  };
  const Value data = turn ? transpose_weight((*weight)[0]) : (*weight)[0];
  return mil::matmul_blockwise(in[0], data, by_row((*weight)[1]), by_row((*weight)[2]), /*bias=*/{},
                               /*round_x=*/false);
}

Value pool(const Op& op, Value x) {
  const Op* widened = x.from(mil::cast);
  const bool plain = widened && mil::is_byte((*widened)[0].dtype());
  const Ints kernel = op.ints("kernel_sizes"), pad = op.ints("pad");
  for (size_t i = 0; i < pad.size(); ++i) {
    if (pad[i] >= kernel[i / 2]) return {};  // a window of nothing but padding gives -infinity
  }
  if (!plain && !is_dequantized(x)) return {};
  const Quantized bytes = plain ? Quantized{(*widened)[0]} : bytes_of(x);
  if (!plain && bytes.scale.real() < 0) return {};
  const Value last = to_channels_last(bytes.data);
  const Value y = to_channels_first(max_pool_bytes(last, {window_over(last, kernel, sliding_of(op))}));
  return plain ? mil::cast(y, DType::fp32) : mil::dequantize(y, bytes.scale, bytes.zero_point, /*axis=*/0);
}

// Moves bytes in place of floats, and drops a conversion there and back.
Value requantized(const Op& op, Value x, Inputs in) {
  const Op* source = source_of(x);
  if (is_dequantized(x) && affine_of(*source) == affine_of(op)) return bytes_of(x).data;
  const Op* joined = x.from(mil::concat);
  if (!joined || !std::ranges::all_of(joined->inputs, is_dequantized)) return {};
  Values parts;
  for (const Value part : joined->inputs) {
    const Value same = requantized(op, part, in);
    parts.push_back(same ? same : mil::emit_like(op, Values{part, in[1], in[2]})[0]);
  }
  return mil::emit_like(*joined, parts)[0];
}

Value rewritten(const Op& op, Inputs in) {
  if (std::ranges::any_of(in, [](Value v) { return v && v.count() == 0; })) return {};
  if (op.is(mil::conv_integer)) return convolve(op, in[0], in[1], in[2], in[3]);
  if (op.is(mil::conv_quantized)) return quantized_conv(op, in);
  if (op.is(mil::conv)) return dequantized_conv(op, in);
  if (op.is(mil::max_pool)) return pool(op, in[0]);
  if (op.is(mil::quantize) && affine_of(op)) return requantized(op, in[0], in);
  if (op.is(mil::matmul)) {
    const Value product = dequantized_matmul(op, in);
    return product ? product : compressed_matmul(op, in);
  }
  if (const Op* widened = op.is(mil::cast) ? in[0].from(mil::cast) : nullptr) {
    const Value bytes = (*widened)[0];
    if (mil::is_byte(bytes.dtype()) && in[0].dtype() == DType::fp32 && op.dtype("dtype") == bytes.dtype())
      return bytes;
  }
  return {};
}

// Whether `rewritten` is likely to change the op. Dynamically quantised transformers have none such.
bool is_worth_a_rewrite(const Op* op) {
  if (op->is(mil::conv_integer) || op->is(mil::conv_quantized)) return true;
  if (op->is(mil::max_pool)) return is_dequantized((*op)[0]);
  if (!op->is(mil::conv) && !op->is(mil::matmul)) return false;
  return is_dequantized((*op)[0]) || (op->is(mil::matmul) && compressed((*op)[1]));
}

// Returns whether it changed the op.
bool replace_in_place(mil::Program& program, Op& op) {
  if (op.is(mil::matmul_integer)) {
    const auto product = as_product(op[0], op[1], op[2], op[3]);
    if (product) program.replace(op, product->arguments());
    return product.has_value();
  }
  const Op* table = op.is(mil::gather) ? compressed(op[0]) : nullptr;
  if (!table || op.integer("axis") != 0 || op[0].rank() < 2) return false;
  program.replace(op, gather_blockwise.with((*table)[0], (*table)[1], (*table)[2], op[1]));
  return true;
}

}  // namespace

void use_integers(mil::Program& program, mil::Context& context, const Settings& /*settings*/) {
  if (std::ranges::any_of(program.ops, is_worth_a_rewrite)) {
    program = mil::rewrite(program, context, {[](const Op& op, Inputs in) {
                             const Value result = rewritten(op, in);
                             return result ? Values{result} : Values();
                           }});
  }
  bool changed = false;
  for (Op* op : program.ops) changed |= replace_in_place(program, *op);
  if (changed) program.prune();
}

}  // namespace coreml_ep::cpu
