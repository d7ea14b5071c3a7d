// A task takes a block of the result panel by panel. The sums of a few rows wait in the first-level cache
// between the multiplier and the epilogue, so that neither has to know the other's variants.
#include "cpu/ops/lowp_product.h"

#include <cmath>

#include "cpu/kernels/dot/int8.h"
#include "cpu/machine/isa.h"
#include "cpu/steps/elementwise/quantization.h"
#include "cpu/steps/matmul/blocking.h"
#include "cpu/steps/matmul/lowp_weight.h"
#include "cpu/steps/matmul/patches.h"
#include "mil/ops/tensor.h"

namespace coreml_ep::cpu {
namespace {

using mil::ceil_div;
using mil::round_up;

enum Input : uint8_t {
  kX,
  kWeight,
  kXZero,
  kWeightZero,
  kSumBias,
  kBias,
  kScale,
  kResidual,
  kResidualScale,
  kResidualZero,
  kSumScale,
  kSumZero
};

constexpr int64_t kMaxPanel = 64;

const SumKernels& table() { return kernels<SumKernels>(); }

const BFloat16Kernels& bfloat16() {
#if defined(__x86_64__)
  if (features().bfloat16) return bfloat16_kernels();
#endif
  fail("this CPU has no bf16 products");
}

template <class T>
const T* advanced(const T* pointer, int64_t count) {
  return pointer ? pointer + count : nullptr;
}

class Product {
 public:
  Product(const Op& op, const NarrowProduct& p)
      : x_dtype_(p.x.dtype()),
        weight_dtype_(p.weight.dtype()),
        patches_(op, p.x.shape(), x_dtype_ == DType::fp32 ? 2 : 1),
        zero_count_(p.weight_zero ? p.weight_zero.count() : 1),
        scale_per_column_(p.scale && p.scale.count() > 1) {
    lay_out(p);
    describe_epilogue(p, op.output().dtype());
    if (p.weight.constant() && (!p.weight_zero || p.weight_zero.constant()))
      weight_ = pack_constant(layout_, p.weight, p.weight_zero);
  }

  Step step() && {
    Step step{.scratch_bytes = copy_bytes_ + (weight_ ? 0 : layout_.bytes()),
              .packed = weight_ ? 1U << kWeight | 1U << kWeightZero : 0,
              .overwrite = 1U << kResidual,
              .flops = 2 * layout_.groups * rows_ * layout_.columns * layout_.depth()};
    step.run = [product = std::move(*this)](const Call& call) { product.run(call); };
    return step;
  }

 private:
  // What one run adds to the description.
  struct Operands {
    const std::byte* a;
    NarrowWeight weight;
    const Multiplier& multiplier;
    SumsFinish finish;
  };

  void lay_out(const NarrowProduct& p) {
    const int64_t size = x_dtype_ == DType::fp32 ? 2 : 1, channels = patches_.channels();
    const bool batched = p.kernel.empty();
    depthwise_ = !batched && p.weight.rank() == 2;
    const int64_t together = p.groups == 1 && !depthwise_ ? patches_.adjacent_taps() : 1;
    const int64_t depth = batched ? channels : channels / p.groups;
    layout_ = {depthwise_ ? 1 : p.groups, patches_.taps() / together, together * depth, p.weight.dim(-1),
               depthwise_ ? 4 : size};
    taps_ = patches_.tap_offsets(together);
    rows_ = batched ? patches_.rows() / p.groups : patches_.rows();
    a_group_step_ = (batched ? rows_ : 1) * depth * size;
    out_group_step_ = (batched ? rows_ : 1) * layout_.columns;
    column_group_step_ = batched ? 0 : layout_.columns;
    // The multiplier reads whole words, and vectors if it is depthwise: only the copy has room after its end.
    const bool in_place =
        size == 1 && !depthwise_ && !patches_.is_padded() && layout_.run % 4 == 0 && flip() == 0;
    copy_bytes_ = in_place ? 0 : round_up(patches_.padded_bytes(), 64);
  }

  void describe_epilogue(const NarrowProduct& p, DType result) {
    kind_ = result == DType::int32    ? SumsFinish::integers
            : result != DType::fp32   ? SumsFinish::bytes
            : x_dtype_ == DType::fp32 ? SumsFinish::from_floats
                                      : SumsFinish::floats;
    const auto bounds = bounds_of(p.activation);
    if (!bounds) activation_ = p.activation;
    finish_.low = bounds ? bounds->low : -INFINITY;
    finish_.high = bounds ? bounds->high : INFINITY;
    finish_.stride = p.columns();
    result_size_ = mil::size_of(result);
    if (kind_ != SumsFinish::bytes) return;
    const auto lowest = static_cast<float>((result == DType::int8 ? -128 : 0) - p.output.zero_point);
    for (float* bound : {&finish_.low, &finish_.high})
      *bound = std::clamp(*bound / p.output.scale, lowest, lowest + 255);
    finish_.output_scale = p.output.scale;
    finish_.output_zero_point = p.output.zero_point;
    if (!p.residual) return;
    kind_ = SumsFinish::added_bytes;
    finish_.factor = static_cast<float>(p.step / p.sum_scale.real());
    finish_.addend_factor = static_cast<float>(p.residual_scale.real() / p.sum_scale.real());
    finish_.addend_zero_point = static_cast<int32_t>(p.residual_zero ? p.residual_zero.integer() : 0);
    finish_.sum_zero_point = static_cast<int32_t>(p.sum_zero ? p.sum_zero.integer() : 0);
    finish_.is_signed = result == DType::int8;
  }

  const Multiplier& multiplier() const {
    if (x_dtype_ == DType::fp32) return bfloat16().multiplier;
    if (depthwise_) return table().depthwise;
    return features().int8_dot ? dot_kernels().multiplier : table().plain;
  }

  // What turns x into the signedness that the multiplier takes.
  uint8_t flip() const { return (x_dtype_ == DType::int8) == multiplier().signed_left ? 0 : 128; }

  void copy_input(const Call& call, int32_t zero_point) const {
    patches_.pad(call.scratch, zero_point, call.threads, [&](int64_t first, int64_t count, std::byte* to) {
      if (x_dtype_ == DType::fp32) return bfloat16().convert(call.in(kX) + first, to, count);
      table().copy(call.in<uint8_t>(kX) + first, flip(), to, count);
    });
  }

  void run(const Call& call) const {
    SumsFinish finish = finish_;
    if (x_dtype_ != DType::fp32) {
      const uint8_t zero = (call.inputs[kXZero] ? *call.in<uint8_t>(kXZero) : 0) ^ flip();
      finish.zero_point = multiplier().signed_left ? static_cast<int8_t>(zero) : zero;
    }
    finish.alpha = call.in(kScale) && !scale_per_column_ ? *call.in(kScale) : 1;
    if (copy_bytes_ > 0) copy_input(call, finish.zero_point);
    if (!weight_) {
      pack_integers(layout_, call.in<uint8_t>(kWeight), weight_dtype_,
                    {call.inputs[kWeightZero], zero_count_}, call.scratch + copy_bytes_, call.threads);
    }
    const NarrowWeight weight(layout_, weight_ ? weight_.get() : call.scratch + copy_bytes_);
    const Operands operands{copy_bytes_ > 0 ? call.scratch : call.in<std::byte>(kX), weight, multiplier(),
                            finish};
    const PanelBlocks blocks(layout_.groups, rows_, layout_.columns, layout_.column_bytes(),
                             call.threads.count());
    call.threads.for_each(blocks.count(), [&](int64_t i) { multiply(call, operands, blocks[i]); });
  }

  // Each row's sum, less its zero point.
  void sum_rows(const PanelSums& p, const Operands& operands, int64_t rows, int32_t* out) const {
    const auto sum = kernels<QuantizationKernels>().sum;
    for (int64_t i = 0; i < rows; ++i) {
      const auto* row = reinterpret_cast<const uint8_t*>(p.a) + p.row_offsets[i];
      int64_t total = -operands.finish.zero_point * layout_.depth();
      for (const int64_t tap : taps_) total += sum(operands.multiplier.signed_left, row + tap, layout_.run);
      out[i] = static_cast<int32_t>(total);
    }
  }

  void multiply(const Call& call, const Operands& operands, const PanelBlock& block) const {
    alignas(64) int32_t sums[kChunkRows * kMaxPanel];
    int64_t row_offsets[kMaxBlockRows];
    int32_t row_sums[kMaxBlockRows];
    patches_.row_offsets(block.row, block.rows, row_offsets);
    const NarrowWeight& weight = operands.weight;
    const std::byte* a = operands.a + block.group * a_group_step_;
    PanelSums p{.a = a,
                .row_offsets = row_offsets,
                .tap_offsets = taps_.data(),
                .taps = layout_.runs,
                .words = layout_.words(),
                .sums = sums};
    if (*weight.has_zeros) sum_rows(p, operands, block.rows, row_sums);

    const int64_t panel = table().panel, tiles = ceil_div(block.rows, operands.multiplier.tile_rows);
    const int64_t corner = block.group * out_group_step_ + block.row * finish_.stride;
    SumsFinish f = operands.finish;
    f.sums = sums;
    for (int64_t column = block.column, end = column + block.columns; column < end; column += panel) {
      const int64_t in_weight = block.group * layout_.columns + column;
      const int64_t in_result = block.group * column_group_step_ + column;
      f.columns = p.columns = std::min(panel, end - column);
      f.column_sums = weight.column_sums + in_weight;
      f.weight_zeros = weight.zeros + in_weight;
      f.sum_bias = advanced(call.in<int32_t>(kSumBias), in_result);
      f.bias = advanced(call.in(kBias), in_result);
      f.scale = scale_per_column_ ? call.in(kScale) + in_result : nullptr;
      if (depthwise_) p.a = a + column;
      p.b = weight.panels + layout_.panel_offset(block.group, column);
      p.order = weight.order + layout_.order_offset(block.group, column);
      // A single tile reads its panel once, so it looks ahead within it.
      p.upcoming = p.b + (tiles == 1 ? 4096 : panel * layout_.column_bytes());
      p.upcoming_step = ceil_div(4 * panel, tiles);
      for (int64_t row = 0; row < block.rows; row += kChunkRows) {
        const int64_t at = corner + row * f.stride + column;
        f.rows = p.rows = std::min(kChunkRows, block.rows - row);
        p.row_offsets = row_offsets + row;
        f.row_sums = *weight.has_zeros ? row_sums + row : nullptr;
        f.addend = advanced(call.in<uint8_t>(kResidual), at * result_size_);
        f.residual = reinterpret_cast<const float*>(f.addend);
        f.out = call.out<std::byte>() + at * result_size_;
        operands.multiplier.run(p);
        table().finish[kind_](f);
      }
    }
    for (int64_t row = 0; activation_.kind != Activation::Kind::none && row < block.rows; ++row) {
      float* line = call.out() + corner + row * f.stride + block.column;
      kernels<ElementwiseKernels>().activate(activation_, line, line, block.columns);
    }
  }

  DType x_dtype_, weight_dtype_;
  Patches patches_;
  int64_t zero_count_;
  bool scale_per_column_, depthwise_ = false;
  NarrowLayout layout_{};
  std::vector<int64_t> taps_;
  int64_t rows_ = 0;  // of a group
  int64_t a_group_step_ = 0, out_group_step_ = 0, column_group_step_ = 0;
  int64_t copy_bytes_ = 0;  // 0 if x is read in place
  mil::Bytes weight_;       // null if it is packed on every run
  SumsFinish::Kind kind_ = SumsFinish::integers;
  SumsFinish finish_{};
  int64_t result_size_ = 0;
  Activation activation_;  // what the finish leaves undone
};

Step pool_bytes(const Op& op) {
  const Patches patches(op, op[0].shape(), 1);
  const bool is_signed = op[0].dtype() == DType::int8;
  const auto run = [=, taps = patches.tap_offsets(1)](const Call& call) {
    const auto* x = call.in<uint8_t>(0);
    if (patches.is_padded()) {
      patches.pad(call.scratch, is_signed ? -128 : 0, call.threads,
                  [&](int64_t first, int64_t count, std::byte* to) { std::memcpy(to, x + first, count); });
      x = reinterpret_cast<const uint8_t*>(call.scratch);
    }
    const int64_t channels = patches.channels();
    const auto maximum = kernels<QuantizationKernels>().maximum;
    call.threads.for_ranges(patches.rows(), channels * patches.taps(), [&](int64_t begin, int64_t end) {
      int64_t offsets[kMaxBlockRows];
      for (int64_t row = begin; row < end; ++row) {
        const int64_t i = (row - begin) % kMaxBlockRows;
        if (i == 0) patches.row_offsets(row, std::min(kMaxBlockRows, end - row), offsets);
        maximum(is_signed, x + offsets[i], taps.data(), patches.taps(), call.out<uint8_t>() + row * channels,
                channels);
      }
    });
  };
  return {run, patches.is_padded() ? patches.padded_bytes() : 0};
}

Shape windowed_shape(const Op& op, int64_t channels) {
  Shape shape = op[0].shape().first(op[0].rank() - 1 - op.param("kernel").ints.size());
  shape.append(patch_counts(op, op[0].shape()));
  shape.push_back(channels);
  return shape;
}

const Steps kSteps{{&narrow_product, [](const Op& op) { return Product(op, NarrowProduct::of(op)).step(); }},
                   {&max_pool_bytes, pool_bytes}};

}  // namespace

NarrowProduct NarrowProduct::of(const Op& op) {
  return {op[kX],
          op[kWeight],
          op[kXZero],
          op[kWeightZero],
          op.ints("kernel"),
          op.ints("strides"),
          op.ints("pad"),
          op.ints("dilations"),
          op.integer("groups"),
          op[kSumBias],
          op[kBias],
          op[kScale],
          op[kResidual],
          {static_cast<Activation::Kind>(op.integer("activation")), op.real("alpha"), op.real("beta")},
          {op.real("output_scale"), static_cast<int32_t>(op.integer("output_zero_point"))},
          op[kResidualScale],
          op[kResidualZero],
          op[kSumScale],
          op[kSumZero],
          op.real("step")};
}

mil::Arguments NarrowProduct::arguments() const {
  return narrow_product.with(x, weight, x_zero, weight_zero, sum_bias, bias, scale, residual, residual_scale,
                             residual_zero, sum_scale, sum_zero, kernel, strides, pad, dilations, groups,
                             static_cast<int64_t>(activation.kind), activation.alpha, activation.beta,
                             output.scale, output.zero_point, step);
}

int64_t NarrowProduct::columns() const {
  return weight.dim(-1) * (kernel.empty() || weight.rank() == 2 ? 1 : groups);
}

void narrow_product_type(const Op& op, mil::OutputTypes& out) {
  out.add(op[kX].dtype() == DType::fp32 ? DType::fp32 : DType::int32,
          windowed_shape(op, NarrowProduct::of(op).columns()));
}

void pool_bytes_type(const Op& op, mil::OutputTypes& out) {
  out.add(op[0].dtype(), windowed_shape(op, op[0].dim(-1)));
}

Value filter_matrices(Value weight, int64_t groups) {
  const int64_t columns = weight.dim(0) / groups, depth = weight.dim(1),
                taps = mil::product(weight.shape().from(2));
  const Value split = mil::reshape(weight, {groups, columns, depth, taps});
  return mil::reshape(mil::transpose(split, {0, 3, 2, 1}), {groups, taps * depth, columns});
}

std::optional<Interval> bounds_of(const Activation& activation) {
  using enum Activation::Kind;
  if (activation.kind == clip) return Interval{activation.alpha, activation.beta};
  if (activation.kind != none && activation.kind != relu) return std::nullopt;
  return Interval{activation.kind == relu ? 0 : -INFINITY, INFINITY};
}

}  // namespace coreml_ep::cpu
