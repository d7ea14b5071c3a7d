// SparseToDenseMatMul. Its first input arrives as the values that SparsePart lists.
#include "mil/ops/sparse_product.h"

#include "mil/ops/tensor.h"
#include "onnx/vocabulary.h"

namespace coreml_ep::onnx {
namespace {

Emitter sparse_to_dense_matmul(Node& node) {
  if (node.input_count() != kSparseParts + 1) node.refuse("a compiled model cannot take a sparse input");
  node.only_on_cpu("Core ML has no sparse inputs");
  const bool transpose_a = node.flag("transA"), transpose_b = node.flag("transB");
  const float given = node.real("alpha", 1);
  const float alpha = node.output_type(0) == DType::fp32 ? given : 1;  // as in ONNX Runtime's kernel
  return [=](Builder&, Inputs in) {
    const Value extent = in[0], elements = in[1], places = in[2], row_starts = in[3], dense = in[4];
    const Shape shape(extent.shape().begin(), extent.shape().end() - 1);
    if (shape.size() != 2 || dense.rank() != 2 || shape[!transpose_a] != dense.dim(transpose_b))
      fail("cannot multiply a sparse matrix of shape ", shape, " by ", dense.shape());
    const Value y = transpose_b ? mil::transpose(dense, {1, 0}) : dense;
    const int64_t rows = shape[transpose_a];
    if (elements.count() == 0) return mil::full(like(y, 0), {rows, y.dim(1)});
    return mil::sparse_product(alpha == 1 ? elements : elements * alpha, places,
                               row_starts.count() > 0 ? row_starts : Value(), y, rows, transpose_a);
  };
}

const Operators kOperators{{"com.microsoft.SparseToDenseMatMul", sparse_to_dense_matmul}};

}  // namespace
}  // namespace coreml_ep::onnx
