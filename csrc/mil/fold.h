// Constant folding. Small results are computed at once. Large ones get an identity from the op and its
// operands, and are computed only when somebody needs their bytes.
#pragma once

#include "mil/builder.h"

namespace coreml_ep::mil {

// The outputs of an op whose operands are all constant, or nothing if it has no step or a huge
// result. `node` is named in an error that comes later, when the bytes are computed.
Values fold(Builder& b, const Op& op, std::string_view node);

}  // namespace coreml_ep::mil
