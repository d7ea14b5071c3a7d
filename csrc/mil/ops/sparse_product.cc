#include "mil/ops/sparse_product.h"

#include "mil/error.h"

namespace coreml_ep::mil {

void detail::sparse_product_type(const Op& op, OutputTypes& out) {
  const Value elements = op[0], places = op[1], row_starts = op[2], y = op[3];
  if (elements.dtype() != y.dtype() || bits_of(y.dtype()) < 32 || y.rank() != 2)
    fail("cannot multiply sparse ", elements.dtype(), " by ", y.type());
  const int64_t stored = elements.count(), rows = op.integer("rows");
  const Shape wanted = row_starts ? Shape{stored} : Shape{stored, 2};
  if (places.shape() != wanted)
    fail("the indices of a sparse matrix have the shape ", places.shape(), ", and need ", wanted);
  const int64_t stored_rows = op.flag("transpose") ? y.dim(0) : rows;
  if (row_starts && row_starts.count() != stored_rows + 1)
    fail("a sparse matrix of ", stored_rows, " rows has ", row_starts.count(), " outer indices");
  out.add(y.dtype(), {rows, y.dim(1)});
}

}  // namespace coreml_ep::mil
