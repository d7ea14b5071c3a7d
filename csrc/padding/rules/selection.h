// What an op that selects does along one axis.
#pragma once

#include "padding/site.h"

namespace coreml_ep::padding {

constexpr int32_t kFill = -1;  // in the place of a source position

bool touches(const Op& op, int64_t axis);
// The source position of each result, for an axis that the op touches.
Indices sources_of(const Site& site, const Op& op, int64_t axis);
Indices without_fills(Indices sources);

}  // namespace coreml_ep::padding
