// Operators on weights that are quantised in blocks, with several elements packed into each byte.
#include <cstring>

#include "mil/ops/elementwise.h"
#include "mil/ops/linear.h"
#include "mil/ops/quantized.h"
#include "mil/ops/tensor.h"
#include "onnx/ops/quantization.h"

namespace coreml_ep::onnx {
namespace {

int64_t read_bits(Node& node) {
  const int64_t bits = node.integer("bits", 4);
  if (bits != 2 && bits != 4 && bits != 8) node.refuse("its weights have ", bits, " bits");
  return bits;
}

int64_t read_block_size(Node& node) {
  const int64_t size = node.require<int64_t>("block_size");
  if (size < 16 || size % 16 != 0 || size > mil::kMaxElements) node.refuse("its block size is ", size);
  return size;
}

// Bytes as a tensor of `shape`, whose rows each start a new byte, low bits first. The result is uint4 where
// that is the same memory, and otherwise uint8.
Value unpack(Value packed, int64_t bits, const Shape& shape) {
  const int64_t per_byte = 8 / bits;
  Shape bytes = shape;
  bytes.back() = mil::ceil_div(shape.back(), per_byte);
  if (packed.count() != mil::product(bytes)) {
    fail(packed.shape(), " bytes do not hold ", shape, " values of ", bits, " bits");
  }
  Builder& b = packed.builder();
  if (bits == 8) return mil::reshape(packed, shape);
  if (bits == 4 && shape.back() % 2 == 0 && packed.constant()) {
    return b.constant({DType::uint4, shape}, packed.constant());
  }
  const Value whole = unsqueeze(mil::cast(mil::reshape(packed, bytes), DType::fp32), -1);
  const auto above = [&](int64_t field) {
    return mil::floor(whole / static_cast<double>(1 << (field * bits)));
  };
  Values fields;
  for (int64_t i = 0; i < per_byte; ++i) {
    fields.push_back(mil::cast(above(i) - above(i + 1) * static_cast<double>(1 << bits), DType::uint8));
  }
  bytes.back() *= per_byte;
  return slice(mil::reshape(mil::concat(fields, -1), bytes), -1, 0, shape.back());
}

// The zero points of unpacked `data`: floats, or of its type. Without any, the middle of the range is zero.
Value zero_points(Value given, Value data, int64_t bits, const Shape& shape) {
  if (!given) {
    const int middle = 1 << (bits - 1), byte = data.dtype() == DType::uint4 ? middle * 0x11 : middle;
    const mil::Type type{data.dtype(), shape};
    return data.builder().generated(
        type, mil::Key("middle", middle),
        [byte, size = type.bytes()](std::byte* out) { std::memset(out, byte, size); });
  }
  if (mil::is_float(given.dtype())) return mil::reshape(given, shape);
  const Value points = unpack(given, bits, shape);
  return points.dtype() == data.dtype() ? points : mil::cast(points, DType::fp16);
}

Emitter matmul_nbits(Node& node) {
  const int64_t depth = node.require<int64_t>("K"), columns = node.require<int64_t>("N");
  const int64_t bits = read_bits(node), block_size = read_block_size(node);
  const bool round_x = node.integer("accuracy_level", 0) == 4;
  if (depth < 1 || depth > mil::kMaxElements || columns < 1) node.refuse("its K or N is out of range");
  if (node.has_input(4)) node.refuse("it reorders its blocks with g_idx");
  if (node.flag("weight_prepacked")) node.refuse("its weight is packed for another provider");
  return [=](Builder&, Inputs in) {
    if (in[0].dim(-1) != depth) fail("the input ", in[0].shape(), " does not end in K = ", depth);
    Shape shape = in[0].shape();
    shape.back() = columns;
    if (in[1].count() == 0) return full(like(in[0], 0), shape) + (in[5] ? in[5] : like(in[0], 0));

    const int64_t blocks = mil::ceil_div(depth, block_size), padded = blocks * block_size;
    const Value data = unpack(in[1], bits, {columns, padded});
    const Value scale = mil::reshape(in[2], {columns, blocks});
    const Value offset = zero_points(in[3], data, bits, scale.shape());
    Value x = in[0].rank() == 1 ? unsqueeze(in[0], 0) : in[0];
    Ints pad(2 * x.rank());
    pad.back() = padded - depth;
    x = mil::pad(x, pad, "constant", 0);
    if (data.constant() && scale.constant() && offset.constant()) {
      return mil::reshape(mil::matmul_blockwise(x, data, scale, offset, in[5], round_x), shape);
    }
    const Value y = mil::matmul(x, dequantize(data, {scale, offset, 1, block_size}), false, true);
    return mil::reshape(in[5] ? y + in[5] : y, shape);
  };
}

// Unlike Gather's, an index that is out of range gives zeros.
Value gather_or_zero(Value table, Value indices, int64_t axis) {
  const int64_t size = table.dim(axis);
  const Value valid = mil::logical_and(mil::less(indices, like(indices, size)),
                                       mil::greater_equal(indices, like(indices, -size)));
  const Value rows = mil::gather(table, mil::select(valid, indices, like(indices, 0)), axis);
  Shape shape = valid.shape();
  shape.resize(shape.size() + table.rank() - axis - 1, 1);
  return mil::select(mil::reshape(valid, shape), rows, like(rows, 0));
}

Emitter gather_block_quantized(Node& node) {
  accept_four_bit_weights(node);
  const int64_t bits = read_bits(node), block_size = read_block_size(node);
  const int64_t gather_axis = node.integer("gather_axis", 0), block_axis = node.integer("quantize_axis", 1);
  return [=](Builder&, Inputs in) {
    Value data = in[0], offset = in[3];
    const int64_t axis = mil::wrap_axis(gather_axis, data.rank());
    if (data.dtype() == DType::uint8) {
      if (in[2].rank() != data.rank()) fail("the scales ", in[2].shape(), " do not fit ", data.shape());
      Shape shape = data.shape();
      shape.back() *= 8 / bits;
      data = unpack(data, bits, shape);
      offset = zero_points(offset, data, bits, in[2].shape());
    }
    return gather_or_zero(dequantize(data, {in[2], offset, block_axis, block_size}), in[1], axis);
  };
}

const Operators kOperators{
    {"com.microsoft.MatMulNBits", matmul_nbits},
    {"com.microsoft.GatherBlockQuantized", gather_block_quantized},
};

}  // namespace
}  // namespace coreml_ep::onnx
