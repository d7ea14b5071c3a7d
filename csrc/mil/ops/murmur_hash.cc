#include "mil/ops/murmur_hash.h"

#include "mil/error.h"

namespace coreml_ep::mil {

void detail::murmur_hash_type(const Op& op, OutputTypes& out) {
  const DType to = op.dtype("dtype");
  if (bits_of(op[0].dtype()) < 32 || (to != DType::int32 && to != DType::uint32))
    fail("cannot hash ", op[0].dtype(), " to ", to);
  out.add(to, op[0].shape());
}

}  // namespace coreml_ep::mil
