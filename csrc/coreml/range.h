// Bounds on the elements of a tensor, so that passes add checks only where a value can go wrong.
#pragma once

#include "coreml/passes.h"

namespace coreml_ep::coreml {

struct Range {
  double low, high;
  bool within(Range other) const { return low >= other.low && high <= other.high; }
  double magnitude() const { return std::max(-low, high); }
};

Range limits_of(DType dtype);  // its finite values
// Exact for a constant, where it covers the finite elements. For a computed integer it may be too wide.
Range range_of(Value value);
// Of an integer op's result, if its arithmetic never wrapped.
Range unwrapped_range(const Op& op);
// Of the finite elements of a float op's result, if nothing overflowed, given those of its operands.
Range float_range(const Op& op, const std::function<Range(size_t)>& operand);
bool is_all_finite(Value constant);

}  // namespace coreml_ep::coreml
