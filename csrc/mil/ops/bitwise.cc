#include "mil/ops/bitwise.h"

#include "mil/builder.h"
#include "mil/ops/reduction.h"
#include "mil/ops/tensor.h"

namespace coreml_ep::mil {
namespace {

const OpFamily kFamily{&bitwise_and};

// Bits are taken this many at a time, so that every constant fits in int32.
constexpr int kDigitBits = 16;
constexpr double kBase = 1 << kDigitBits;

// For columns of numbers that have `bits` bits with their sign.
Value and_of_columns(Value x, Value y, int bits) {
  Ints weights;
  for (int i = 0; i < kDigitBits; ++i) weights.push_back(int64_t{1} << i);
  const Value powers = x.builder().ints(weights, x.dtype());
  const auto bits_in = [&](Value v) { return floor_mod(floor_div(v, powers), like(v, 2)); };
  const Value both = bits_in(x) * bits_in(y);
  if (bits == kDigitBits) {
    weights.back() = -weights.back();
    return reduce_sum(both * x.builder().ints(weights, x.dtype()), {1}, /*keep_dims=*/true);
  }
  const Value base = like(x, kBase);
  const Value high = and_of_columns(floor_div(x, base), floor_div(y, base), bits - kDigitBits);
  return high * base + reduce_sum(both * powers, {1}, /*keep_dims=*/true);
}

}  // namespace

namespace detail {

void bitwise_type(const Op& op, OutputTypes& out) {
  if (!is_integer(op[0].dtype()) || op[0].type() != op[1].type()) {
    fail("cannot combine the bits of ", op[0].type(), " and ", op[1].type());
  }
  same_type(op, out);
}

Values expand_bitwise_and(const Op& op) {
  const Shape column{op[0].count(), 1};
  const Value result = and_of_columns(reshape(op[0], column), reshape(op[1], column), bits_of(op[0].dtype()));
  return {reshape(result, op[0].shape())};
}

}  // namespace detail
}  // namespace coreml_ep::mil
