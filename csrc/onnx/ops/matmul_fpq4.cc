// MatMulFpQ4, the forerunner of MatMulNBits. Its weight is one list of bytes, with the blocks of each column
// in turn. A block is an fp32 scale, perhaps a byte for the zero point, and 32 elements of 4 bits.
#include "mil/ggml_formats.h"
#include "mil/ops/coded_tables.h"
#include "mil/ops/elementwise.h"
#include "mil/ops/linear.h"
#include "mil/ops/quantized.h"
#include "mil/ops/tensor.h"
#include "onnx/ops/packed_bits.h"
#include "onnx/ops/quantization.h"

namespace coreml_ep::onnx {
namespace {

constexpr int64_t kBits = 4, kBlock = 32, kScaleBytes = 4, kDataBytes = 16;

// For each element of a column, the place of its bits. Byte i of a block holds the elements i and i + 16.
Ints stored_places(int64_t count) {
  Ints places;
  for (int64_t i = 0; i < count; ++i)
    places.push_back(i / kBlock * kBlock + i % kDataBytes * 2 + i % kBlock / kDataBytes);
  return places;
}

// x [..., padded K] times the columns in `blocks`, which has a row of bytes for each block.
Value multiply(Builder& b, Value x, Value blocks, int64_t columns) {
  const int64_t depth = x.dim(-1), size = blocks.dim(1);
  const Shape by_block{columns, depth / kBlock};
  const Value data = unpack(slice(blocks, 1, size - kDataBytes, size), kBits, {columns, depth});
  const Value scale = mil::reshape(
      mil::gather_packed(slice(blocks, 1, 0, kScaleBytes), mil::arange(b, blocks.dim(0)), mil::kGgmlFp32),
      by_block);
  // A zero point may be beyond 4 bits, so it becomes a float.
  const Value given = size > kScaleBytes + kDataBytes
                          ? mil::cast(slice(blocks, 1, kScaleBytes, kScaleBytes + 1), DType::fp32)
                          : Value();
  const Value offset = zero_points(given, data, kBits, by_block);
  const Ints places = stored_places(depth);
  if (data.constant())
    return mil::matmul_blockwise(x, permute_rows(data, places), scale, offset, {}, /*round_x=*/false);
  return mil::matmul(mil::gather(x, b.ints(mil::inverse_of(places), DType::int32), -1),
                     dequantize(data, {scale, offset, 1, kBlock}), /*transpose_x=*/false,
                     /*transpose_y=*/true);
}

Emitter matmul_fpq4(Node& node) {
  // The schema promises blocks of 64 for type 2, but ONNX Runtime reads every type but 0 as type 1.
  const int64_t block_bytes =
      kScaleBytes + kDataBytes + (node.flag("blk_quant_type", /*otherwise=*/true) ? 1 : 0);
  node.needs_value(2);
  if (!node.input(1).is_constant)
    node.only_on_cpu("Core ML cannot read scales from bytes that are not constants");
  return [=](Builder& b, Inputs in) {
    const Ints sizes = in[2].ints();
    if (sizes.size() != 2 || sizes[1] < 0 || sizes[1] > mil::kMaxElements || in[0].rank() == 0 ||
        in[0].dim(-1) != sizes[0]) {
      fail("cannot multiply ", in[0].shape(), " by a weight of shape ", sizes);
    }
    const int64_t padded = mil::round_up(sizes[0], kBlock),
                  blocks = mil::product(Ints{padded / kBlock, sizes[1]});
    if (in[1].count() % block_bytes != 0 || in[1].count() / block_bytes != blocks)
      fail(in[1].shape(), " bytes do not hold a weight of shape ", sizes);
    Shape shape = in[0].shape();
    shape.back() = sizes[1];
    if (blocks == 0) return full(like(in[0], 0), shape);
    const Value x = in[0].rank() == 1 ? unsqueeze(in[0], 0) : in[0];
    Ints pad(2 * x.rank());
    pad.back() = padded - sizes[0];
    return mil::reshape(
        multiply(b, mil::pad(x, pad, "constant", 0), mil::reshape(in[1], {blocks, block_bytes}), sizes[1]),
        shape);
  };
}

const Operators kOperators{{"com.microsoft.MatMulFpQ4", matmul_fpq4}};

}  // namespace
}  // namespace coreml_ep::onnx
