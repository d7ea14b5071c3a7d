#include "mil/ops/inverse.h"

#include "mil/builder.h"
#include "mil/ops/reduction.h"
#include "mil/ops/tensor.h"

namespace coreml_ep::mil {
namespace {

const OpFamily kFamily{&matrix_inverse};

// Core ML compiles about 20 ops for each column, so this allows as many ops as an unrolled loop may have.
constexpr int64_t kMaxUnrolledColumns = 1000;

// Makes row k of x [batch, N, width] the pivot of the first column, clears that column, and drops it.
Value eliminate(Value x, int64_t k) {
  Builder& b = x.builder();
  const int64_t size = x.dim(1), width = x.dim(2);
  const Value rows = along_axis(arange(b, size), 1, 3);
  const Value candidates = slice(slice(x, 2, 0, 1), 1, k, size);
  const Value chosen = reduce_argmax(abs(candidates), 1, /*keep_dims=*/true) + static_cast<double>(k);
  const Value pivot_row = gather_along_axis(x, tile(chosen, {1, 1, width}), 1);
  const Value scaled = slice(pivot_row, 2, 1, width) / slice(pivot_row, 2, 0, 1);
  const Value swapped = select(equal(rows, chosen), slice(x, 1, k, k + 1), x);
  const Value cleared = slice(swapped, 2, 1, width) - slice(swapped, 2, 0, 1) * scaled;
  return select(equal(rows, b.integer(k, DType::int32)), scaled, cleared);
}

}  // namespace

void detail::inverse_type(const Op& op, OutputTypes& out) {
  if (op[0].rank() < 2 || op[0].dim(-1) != op[0].dim(-2))
    fail("the matrices must be square, but the shape is ", op[0].shape());
  same_type(op, out);
}

// The steps that turn x into the identity turn the identity beside it into the inverse.
Values detail::expand_inverse(const Op& op) {
  const int64_t size = op[0].dim(-1);
  if (size > kMaxUnrolledColumns)
    fail("Core ML gets an inverse unrolled, and its ", size, " columns are more than ", kMaxUnrolledColumns,
         ".");
  const Shape shape{op[0].count() / (size * size), size, size};
  const Value indices = arange(op[0].builder(), size);
  const Value unit = cast(equal(unsqueeze(indices, 1), indices), op[0].dtype());
  Value x = concat({reshape(op[0], shape), broadcast_to(unit, shape)}, 2);
  for (int64_t k = 0; k < size; ++k) x = eliminate(x, k);
  return {reshape(x, op[0].shape())};
}

}  // namespace coreml_ep::mil
