// Operators that read or write the elements that another tensor names.
#include "builders/forms.h"
#include "mil/ops/tensor.h"

namespace coreml_ep::builders {
namespace {

// One known index is a slice, which the CPU can often take without copying.
Emitter gather(Node& node) {
  const int64_t given_axis = node.integer("axis", 0);
  return [=](Builder&, Inputs in) {
    const Value x = in[0], indices = in[1];
    if (x.constant() || !indices.constant() || indices.count() != 1)
      return mil::gather(x, indices, given_axis);
    const int64_t axis = mil::wrap_axis(given_axis, x.rank()), size = x.dim(axis), index = indices.integer();
    if (index < -size || index >= size) fail("index ", index, " is out of range for a size of ", size);
    const int64_t begin = index < 0 ? index + size : index;
    Shape shape = x.shape().first(axis);
    shape.append(indices.shape());
    shape.append(x.shape().from(axis + 1));
    return mil::reshape(mil::slice(x, axis, begin, begin + 1), shape);
  };
}

const Operators kOperators{
    {"Gather", gather},
};

}  // namespace
}  // namespace coreml_ep::builders
