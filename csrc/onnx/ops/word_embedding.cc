// WordConvEmbedding: a character CNN. Each word's characters are embedded and convolved, and the maximum over
// its windows goes through tanh.
#include "mil/ops/linear.h"
#include "mil/ops/reduction.h"
#include "mil/ops/tensor.h"
#include "onnx/vocabulary.h"

namespace coreml_ep::onnx {
namespace {

// The characters in each window of each word, as [words, windows, width]. A word is as long as it has
// positive ids. Windows past its end repeat its last window, which changes no maximum.
Value windows_of(Value ids, int64_t width) {
  Builder& b = ids.builder();
  const int64_t words = ids.dim(0), count = ids.dim(1) - width + 1;
  const Value zero = mil::like(ids, 0);
  const Value lengths =
      mil::reduce_sum(mil::cast(mil::greater(ids, zero), DType::int32), {1}, /*keep_dims=*/true);
  const Value starts =
      mil::minimum(mil::arange(b, count), mil::maximum(lengths - static_cast<double>(width), zero));
  const Value places =
      mil::reshape(mil::unsqueeze(starts, 2) + mil::arange(b, width), {words, count * width});
  return mil::reshape(mil::gather_along_axis(ids, places, 1), {words, count, width});
}

// As in ONNX Runtime, an id outside the table stands for zeros.
Value embed(Value ids, Value table) {
  const Value size = ids.builder().integer(table.dim(0), ids.dtype());
  const Value known = mil::logical_and(mil::greater_equal(ids, mil::like(ids, 0)), mil::less(ids, size));
  return mil::gather(mil::pad(table, {0, 1, 0, 0}, "constant", 0.0), mil::select(known, ids, size), 0);
}

Emitter word_conv_embedding(Node& node) {
  // Where given, these repeat sizes of the weight.
  const Ints stated{node.integer("embedding_size", -1), -1, node.integer("conv_window_size", -1),
                    node.integer("char_embedding_size", -1)};
  return [=](Builder&, Inputs in) {
    const Value ids = in[0], weight = in[1], bias = in[2], table = in[3];
    if (weight.rank() != 4 || table.rank() != 2 || weight.dim(3) != table.dim(1) ||
        bias.shape() != Shape{weight.dim(0)})
      fail("the weight ", weight.type(), " does not suit the bias ", bias.type(), " and the table ",
           table.type());
    if (weight.dim(1) == 0) fail("its weight has no channel: ", weight.type());
    for (int64_t axis = 0; axis < 4; ++axis) {
      if (stated[axis] != -1 && stated[axis] != weight.dim(axis))
        fail("an attribute says that axis ", axis, " of the weight ", weight.type(), " has size ",
             stated[axis]);
    }
    const int64_t filters = weight.dim(0), width = weight.dim(2), depth = width * table.dim(1);
    if (ids.rank() != 2 || ids.dim(1) < std::max<int64_t>(width, 1))
      fail("the words ", ids.type(), " must be rows that hold a window of ", width, " characters");

    // ONNX Runtime reads the start of the weight as if it had one channel.
    const Value matrix = mil::reshape(
        mil::slice(mil::reshape(weight, {weight.count()}), 0, 0, filters * depth), {filters, depth});
    const Value patches = embed(windows_of(ids, width), table);
    const Value sums = mil::matmul(mil::reshape(patches, {ids.dim(0), patches.dim(1), depth}), matrix,
                                   /*transpose_x=*/false, /*transpose_y=*/true);
    // The bias and tanh keep the order, so they can follow the maximum.
    const Value y = mil::tanh(mil::reduce_max(sums, {1}, /*keep_dims=*/false) + bias);
    // A row that does not start with a positive id is no word. ONNX Runtime leaves its result unwritten.
    return mil::select(mil::greater(mil::slice(ids, 1, 0, 1), mil::like(ids, 0)), y, mil::like(y, 0));
  };
}

const Operators kOperators{{"com.microsoft.WordConvEmbedding", word_conv_embedding}};

}  // namespace
}  // namespace coreml_ep::onnx
