// GatherBlockQuantized. The table stays compressed, and only the chosen slices are decoded.
#include "mil/ops/coded_tables.h"
#include "mil/ops/elementwise.h"
#include "mil/ops/quantized.h"
#include "mil/ops/tensor.h"
#include "onnx/ops/packed_bits.h"
#include "onnx/ops/quantization.h"

namespace coreml_ep::onnx {
namespace {

struct Table {
  Value data, scale, zero_point;
  int64_t block_axis, block_size;
  int64_t bits;  // of each element, if the data are bytes

  bool is_packed() const { return data.dtype() == DType::uint8; }
  bool has_floats() const { return mil::working_type(data.dtype()) == DType::fp32; }
  bool is_weight() const {
    return !has_floats() && data.constant() && scale.constant() && (!zero_point || zero_point.constant());
  }
  Shape shape() const {
    Shape sizes = data.shape();
    if (is_packed()) sizes.back() *= 8 / bits;
    return sizes;
  }
  // With one scale for each block.
  Shape blocks() const {
    Shape sizes = shape();
    sizes[block_axis] = mil::ceil_div(sizes[block_axis], block_size);
    return sizes;
  }
  void unpack_bytes() {
    if (!is_packed()) return;
    data = unpack(data, bits, shape());
    zero_point = zero_points(zero_point, data, bits, scale.shape());
    bits = 8;
  }
};

// A table of floats may share its scales along any axis but that of the blocks.
void check(const Table& table) {
  Shape wanted = table.blocks();
  for (int64_t axis = 0; table.has_floats() && axis < std::min(table.data.rank(), table.scale.rank());
       ++axis) {
    if (axis != table.block_axis && table.scale.dim(axis) == 1) wanted[axis] = 1;
  }
  if (table.scale.shape() != wanted)
    fail("the scales ", table.scale.shape(), " do not fit ", table.shape(), " in blocks of ",
         table.block_size);
  if (!table.zero_point) return;
  if (table.has_floats()) fail("a table of floats takes no zero points");
  if (table.is_packed()) wanted.back() = mil::ceil_div(wanted.back(), 8 / table.bits);
  if (table.zero_point.shape() != wanted)
    fail("the zero points ", table.zero_point.shape(), " do not fit the scales ", table.scale.shape());
}

Value from_start(Value indices, int64_t size) {
  return mil::select(mil::less(indices, like(indices, 0)), indices + like(indices, size), indices);
}

// Constant integers make a compressed weight, and each back end has a gather from that.
Value gather_from_weight(Table table, Value indices, int64_t axis) {
  table.unpack_bytes();
  const auto in_front = [&](Value v) {
    return v && axis > 0 ? move_axis(mil::widen_nibbles(v), axis, 0) : v;
  };
  const int64_t block_axis =
      table.block_axis == axis ? 0 : table.block_axis + (table.block_axis < axis ? 1 : 0);
  const Value weight = dequantize(in_front(table.data), {in_front(table.scale), in_front(table.zero_point),
                                                         block_axis, table.block_size});
  // A short last block is decoded whole and cut, which has to wait until the slices are chosen.
  const mil::Op* cut = weight.from(mil::slice_by_index);
  const Value whole = cut ? (*cut)[0] : weight;
  Value rows =
      mil::gather(whole, whole.dim(0) == weight.dim(0) ? indices : from_start(indices, weight.dim(0)), 0);
  for (int64_t each = -1; each > -weight.rank(); --each) rows = slice(rows, each, 0, weight.dim(each));
  // The axes that stood before the gathered one go back in front of the indices'.
  Ints order = mil::iota(0, rows.rank());
  std::rotate(order.begin(), order.begin() + indices.rank(), order.begin() + indices.rank() + axis);
  return mil::transpose(rows, order);
}

// For any other table: its slices and their scales make a small one, which is decoded whole.
Value gather_and_dequantize(Table table, Value given, int64_t axis) {
  const Value indices = from_start(mil::reshape(given, {given.count()}), table.shape()[axis]);
  const bool is_packed = table.is_packed() && axis != table.data.rank() - 1;
  if (!is_packed) table.unpack_bytes();
  const Value by_block = axis == table.block_axis ? indices / static_cast<double>(table.block_size) : indices;
  if (axis == table.block_axis) table.block_size = 1;
  table.data = mil::gather_coded(table.data, indices, axis);
  if (table.scale.dim(axis) > 1) table.scale = mil::gather(table.scale, by_block, axis);
  if (table.zero_point) table.zero_point = mil::gather_coded(table.zero_point, by_block, axis);
  if (!is_packed) table.bits = 8;
  table.scale = mil::broadcast_to(table.scale, table.blocks());
  if (is_packed) table.unpack_bytes();
  return dequantize(table.data, {table.scale, table.zero_point, table.block_axis, table.block_size});
}

// Unlike Gather's, an index that is out of range gives zeros.
Value gather_or_zero(const Table& table, Value given, int64_t axis) {
  Shape shape = table.shape().first(axis);
  shape.append(given.shape());
  shape.append(table.shape().from(axis + 1));
  if (table.data.count() == 0 || given.count() == 0) return full(like(table.scale, 0), shape);
  const int64_t size = table.shape()[axis];
  const Value valid =
      mil::logical_and(mil::less(given, like(given, size)), mil::greater_equal(given, like(given, -size)));
  const auto gather = table.is_weight() ? gather_from_weight : gather_and_dequantize;
  const Value rows = mil::reshape(gather(table, mil::select(valid, given, like(given, 0)), axis), shape);
  Shape by_slice = given.shape();
  by_slice.resize(shape.size() - axis, 1);
  return mil::select(mil::reshape(valid, by_slice), rows, like(rows, 0));
}

Emitter gather_block_quantized(Node& node) {
  node.accepts_four_bits();
  const bool has_floats = mil::working_type(node.input_type(0)) == DType::fp32;
  if (has_floats) node.ignore("bits");
  const int64_t bits = has_floats ? 8 : read_bits(node);
  // With 0, the whole axis is one block.
  const int64_t block_size =
      has_floats && node.find<int64_t>("block_size") == 0 ? mil::kMaxElements : read_block_size(node);
  const int64_t gather_axis = node.integer("gather_axis", 0),
                quantize_axis = node.integer("quantize_axis", 1);
  return [=](Builder&, Inputs in) {
    const Value scale = mil::cast(in[2], mil::working_type(in[2].dtype()));
    Table table{in[0], scale, in[3], mil::wrap_axis(quantize_axis, in[0].rank()), block_size, bits};
    table.block_size = std::clamp<int64_t>(table.shape()[table.block_axis], 1, block_size);
    check(table);
    return mil::cast(gather_or_zero(table, in[1], mil::wrap_axis(gather_axis, in[0].rank())), in[2].dtype());
  };
}

const Operators kOperators{{"com.microsoft.GatherBlockQuantized", gather_block_quantized}};

}  // namespace
}  // namespace coreml_ep::onnx
