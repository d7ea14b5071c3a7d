#include "mil/ops/kv_cache.h"

#include "mil/builder.h"
#include "mil/ops/tensor.h"

namespace coreml_ep::mil {
namespace {
const OpFamily kFamily{&extend_cache, &clear_tail};
}  // namespace

void detail::extend_cache_type(const Op& op, OutputTypes& out) {
  const Value fresh = op[0], past = op[1];
  const int64_t length = op.integer("length");
  if (fresh.rank() != 4 || fresh.dim(2) > length) {
    fail("a cache of ", length, " rows cannot take ", fresh.shape());
  }
  if (op[2].type() != Type{DType::int32, {fresh.dim(0)}}) {
    fail("the lengths ", op[2].type(), " do not fit a batch of ", fresh.dim(0));
  }
  Type type = fresh.type();
  if (past) {
    if (past.rank() == 4) type.shape[2] = past.dim(2);
    if (past.type() != type) fail("the cache ", past.type(), " cannot take ", fresh.type());
  }
  type.shape[2] = length;
  out.add(type.dtype, type.shape);
}

// Each row of the result is gathered from the past rows, the fresh ones and one of zeros.
Values detail::expand_extend_cache(const Op& op) {
  const Value fresh = op[0], past = op[1];
  Builder& b = fresh.builder();
  const int64_t batch = fresh.dim(0), heads = fresh.dim(1), added = fresh.dim(2), width = fresh.dim(3);
  const int64_t old = past ? past.dim(2) : 0, rows = old + added + 1;
  Values parts{fresh, full(like(fresh, 0), {batch, heads, 1, width})};
  if (past) parts.insert(0, past);
  const Value source = reshape(concat(parts, 2), {batch * heads * rows, width});

  const Value row = arange(b, op.integer("length")), kept = reshape(op[2], {batch, 1, 1});
  const Value later = minimum(row - kept, like(row, added)) + old;
  const Value starts = reshape(arange(b, batch * heads) * rows, {batch, heads, 1});
  return {gather(source, starts + select(less(row, kept), row, later), 0)};
}

Values detail::expand_clear_tail(const Op& op) {
  const Value row = unsqueeze(arange(op[0].builder(), op[0].dim(2)), 1);
  return {select(less(row, along_axis(op[1], 0, 4)), op[0], like(op[0], 0))};
}

}  // namespace coreml_ep::mil
