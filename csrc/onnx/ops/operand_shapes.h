// Words for operators whose operands must have exact shapes, and do not broadcast.
#pragma once

#include "onnx/node.h"

namespace coreml_ep::onnx {

// An absent operand passes.
inline void expect_shape(Value x, const Shape& shape, const char* name) {
  if (x && x.shape() != shape) fail(name, " must be ", shape, ", but is ", x.shape());
}

// The axes of `leading`, and then those of `last`.
inline Shape followed_by(Shape leading, const Shape& last) {
  leading.append(last);
  return leading;
}

// The sizes of all axes of x but the last `count`.
inline Shape leading_sizes(Value x, int64_t count, const char* name) {
  if (x.rank() < count) fail(name, " must have rank ", count, " or more, but is ", x.shape());
  return x.shape().first(x.rank() - count);
}

}  // namespace coreml_ep::onnx
