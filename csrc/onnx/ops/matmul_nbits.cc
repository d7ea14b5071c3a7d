// MatMulNBits, a product with a weight that is quantised in blocks, and the operators that fuse several.
#include "mil/ops/elementwise.h"
#include "mil/ops/linear.h"
#include "mil/ops/quantized.h"
#include "mil/ops/reduction.h"
#include "mil/ops/tensor.h"
#include "onnx/ops/packed_bits.h"
#include "onnx/ops/quantization.h"

namespace coreml_ep::onnx {
namespace {

// The attributes of one product.
struct Sizes {
  int64_t depth, columns, bits, block_size;
  bool round_x;
};

// Its operands. The last three may be null.
struct Weight {
  Value data, scale, bias = {}, zero_point = {};
  Value groups = {};  // g_idx: for each element along K, the block whose scale it takes
};

int64_t read_size(Node& node, std::string_view name) {
  const int64_t size = node.require<int64_t>(name);
  if (size < 1 || size > mil::kMaxElements) node.refuse("its ", name, " is out of range");
  return size;
}

Sizes read_sizes(Node& node, std::string_view columns = "N") {
  return {read_size(node, "K"), read_size(node, columns), read_bits(node), read_block_size(node),
          /*round_x=*/node.integer("accuracy_level", 0) == 4};
}

// The order of K, padded to whole blocks, in which each block's elements are neighbours. The padding fills
// the gaps. Nothing if a block has too many elements.
std::optional<Ints> sorted_by_block(const Ints& groups, int64_t blocks, int64_t block_size) {
  Ints order(blocks * block_size, -1), filled(blocks, 0);
  for (size_t i = 0; i < groups.size(); ++i) {
    const int64_t block = groups[i];
    if (filled[block] == block_size) return std::nullopt;
    order[block * block_size + filled[block]++] = static_cast<int64_t>(i);
  }
  auto padding = static_cast<int64_t>(groups.size());
  for (int64_t& source : order) source = source < 0 ? padding++ : source;
  return order;
}

// x is [..., K], and so is the result with N for K.
Value multiply(Value x, const Weight& weight, const Sizes& sizes) {
  const auto [depth, columns, bits, block_size, may_round] = sizes;
  if (x.dim(-1) != depth) fail("the input ", x.shape(), " does not end in K = ", depth);
  Shape shape = x.shape();
  shape.back() = columns;
  const auto biased = [&](Value y) { return mil::reshape(weight.bias ? y + weight.bias : y, shape); };
  if (weight.data.count() == 0) return biased(full(like(x, 0), shape));

  const int64_t blocks = mil::ceil_div(depth, block_size), padded = blocks * block_size;
  Value data = unpack(weight.data, bits, {columns, padded});
  const Value scale = mil::reshape(weight.scale, {columns, blocks});
  const Value offset = zero_points(weight.zero_point, data, bits, scale.shape());
  if (x.rank() == 1) x = unsqueeze(x, 0);
  const auto by_transpose = [&](Value matrix) {
    return biased(mil::matmul(x, matrix, /*transpose_x=*/false, /*transpose_y=*/true));
  };

  std::optional<Ints> order;
  if (weight.groups) {
    if (weight.groups.count() != depth && weight.groups.count() != padded)
      fail("g_idx ", weight.groups.shape(), " does not fit K = ", depth);
    const Value groups = slice(mil::reshape(weight.groups, {weight.groups.count()}), 0, 0, depth);
    const Ints known = groups.constant() ? groups.ints() : Ints();
    for (const int64_t block : known) {
      if (block < 0 || block >= blocks) fail("g_idx names the block ", block, ", but there are ", blocks);
    }
    if (groups.constant() && data.constant()) order = sorted_by_block(known, blocks, block_size);
    if (!order) {
      const auto each = [&](Value by_block) { return mil::gather(mil::widen_nibbles(by_block), groups, 1); };
      const Value elements = slice(mil::widen_nibbles(data), 1, 0, depth);
      return by_transpose(mil::centered(elements, each(offset), scale.dtype()) * each(scale));
    }
  }

  Ints pad(2 * x.rank());
  pad.back() = padded - depth;
  x = mil::pad(x, pad, "constant", 0);
  if (order && !std::ranges::is_sorted(*order)) {
    x = mil::gather(x, x.builder().ints(*order, DType::int32), -1);
    data = permute_rows(data, *order);
  }
  if (!data.constant() || !scale.constant() || !offset.constant())
    return by_transpose(dequantize(data, {scale, offset, 1, block_size}));
  // ONNX Runtime rounds x for neither of these, and a result must be no less exact than its.
  const bool round_x =
      may_round && !weight.groups && !(weight.zero_point && mil::is_float(weight.zero_point.dtype()));
  return mil::reshape(mil::matmul_blockwise(x, data, scale, offset, weight.bias, round_x), shape);
}

Emitter matmul_nbits(Node& node) {
  const Sizes sizes = read_sizes(node);
  node.ignore("weight_prepacked");  // so does ONNX Runtime's CPU kernel, which reads the usual layout
  return [=](Builder&, Inputs in) {
    return multiply(
        in[0], {.data = in[1], .scale = in[2], .bias = in[5], .zero_point = in[3], .groups = in[4]}, sizes);
  };
}

// x · W + x · A · B, where an empty B switches the adapter off.
Emitter matmul_nbits_qlora(Node& node) {
  const Sizes base = read_sizes(node);
  const int64_t bits = read_bits(node, "lora_bits"), block_size = read_block_size(node, "lora_block_size");
  return [=](Builder&, Inputs in) {
    const Value y = multiply(in[0], {in[1], in[2]}, base);
    if (in[5].count() == 0) return y;
    const int64_t rank = in[4].count() / mil::ceil_div(base.depth, block_size);
    if (rank == 0) fail("the adapter's scales ", in[4].shape(), " do not fit K = ", base.depth);
    const Value down = multiply(in[0], {in[3], in[4]}, {base.depth, rank, bits, block_size, base.round_x});
    return y + multiply(down, {in[5], in[6]}, {rank, base.columns, bits, block_size, /*round_x=*/false});
  };
}

// The fused operators begin with x, a residual to add to it, and the scale of an RMS norm.
struct Normalised {
  Value sum, x;
};

Normalised normalised(Inputs in, float epsilon) {
  const Value sum = in[1] ? in[0] + in[1] : in[0];
  return {sum, in[2] ? mil::rms_norm(sum, in[2], {sum.rank() - 1}, epsilon) : sum};
}

Weight weight_at(Inputs in, size_t first) { return {in[first], in[first + 1], in[first + 2]}; }

Emitter matmul_nbits_qkv(Node& node) {
  const Sizes queries = read_sizes(node, "Nq"), keys = read_sizes(node, "Nkv");
  const float epsilon = node.real("epsilon", 1e-6F);
  return [=](Builder&, Inputs in) -> Outputs {
    const auto [sum, x] = normalised(in, epsilon);
    return {multiply(x, weight_at(in, 3), queries), multiply(x, weight_at(in, 6), keys),
            multiply(x, weight_at(in, 9), keys), sum};
  };
}

Emitter matmul_nbits_mlp(Node& node) {
  const Sizes sizes = read_sizes(node);
  const float epsilon = node.real("epsilon", 1e-5F);
  if (const auto activation = node.require<std::string>("activation"); activation != "silu")
    node.refuse("its activation, ", activation, ", is unknown");
  return [=](Builder&, Inputs in) -> Outputs {
    const auto [sum, x] = normalised(in, epsilon);
    return {mil::silu(multiply(x, weight_at(in, 3), sizes)) * multiply(x, weight_at(in, 6), sizes), sum};
  };
}

const Operators kOperators{
    {"com.microsoft.MatMulNBits", matmul_nbits},
    {"com.microsoft.MatMulNBitsMlp", matmul_nbits_mlp},
    {"com.microsoft.MatMulNBitsQkv", matmul_nbits_qkv},
    {"com.microsoft.MatMulNBitsQLoRA", matmul_nbits_qlora},
};

}  // namespace
}  // namespace coreml_ep::onnx
