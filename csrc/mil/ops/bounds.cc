#include "mil/ops/bounds.h"

#include "mil/builder.h"
#include "mil/ops/elementwise.h"
#include "mil/ops/tensor.h"

namespace coreml_ep::mil {
namespace {
const OpFamily kFamily{&check_bounds};
}  // namespace

void detail::check_bounds_type(const Op& op, OutputTypes& out) {
  if (op[0].dtype() != DType::int64) fail("a ", op.text("noun"), " must be int64, not ", op[0].dtype());
  same_type(op, out);
}

// A lookup catches an index past the table's end, so a negative element is moved there.
Values detail::expand_check_bounds(const Op& op) {
  const Value x = op[0];
  Builder& b = x.builder();
  const int64_t size = op.integer("largest") + 1;
  return {gather(arange(b, size, DType::int64), select(less(x, like(x, 0)), b.integer(size), x), 0)};
}

}  // namespace coreml_ep::mil
