// What the values of an fp32 weight allow: which shortcuts would change a result by more than its rounding.
// Each answer is found once and kept with the constant.
#pragma once

#include "mil/program.h"

namespace coreml_ep::mil {

// Whether `weight` is a constant of small integers times one power of two, such as ones or a Sobel filter.
// Its products with masks and counts are exact, so a model may compare them or round them down, and nothing
// may be folded into it.
bool is_integral(Value weight);

bool is_finite(Value weight);  // false for a computed one

struct FilterValues {
  bool finite = false;
  // No filter is integral, and there are weights of both signs. Sums are then rounded in any case, and their
  // error is relative to their terms and not to themselves.
  bool learnt = false;
};

// For filters along the first axis. Nothing is known of a computed weight.
FilterValues filter_values(Value weight);

}  // namespace coreml_ep::mil
