// Bounds on the elements of a tensor, so that passes add checks only where a value can go wrong.
#pragma once

#include "coreml/passes.h"

namespace coreml_ep::coreml {

struct Range {
  double low, high;
  bool within(Range other) const { return low >= other.low && high <= other.high; }
  double magnitude() const { return std::max(-low, high); }
};

Range limits_of(DType integer_type);
// Exact for a constant, where it covers the finite elements. For a computed integer it may be too wide.
Range range_of(Value value);
// Of an integer op's result, if its arithmetic never wrapped.
Range unwrapped_range(const Op& op);

}  // namespace coreml_ep::coreml
