// Operators that read or change a shape and leave the elements in their order.
// Exported models are mostly made of these, and they run again for every new input shape.
#include "mil/ops/tensor.h"
#include "onnx/vocabulary.h"

namespace coreml_ep::onnx {
namespace {

Emitter shape(Node& node) {
  node.needs_only_shape(0);
  const int64_t start = node.integer("start", 0), end = node.integer("end", INT64_MAX);
  return [=](Builder& b, Inputs in) {
    const int64_t rank = in[0].rank();
    const auto bound = [&](int64_t i) { return std::clamp<int64_t>(i < 0 ? i + rank : i, 0, rank); };
    const int64_t* sizes = in[0].shape().data();
    return b.ints({sizes + bound(start), sizes + std::max(bound(start), bound(end))});
  };
}

Emitter size(Node& node) {
  node.needs_only_shape(0);
  return [](Builder& b, Inputs in) { return b.integer(in[0].count()); };
}

// Replaces each 0 with the input's size on that axis, and one -1 with what is left.
Shape resolve_target(const Shape& from, const Ints& target, bool allow_zero) {
  Shape to = target;
  int64_t* open = nullptr;
  for (size_t i = 0; i < to.size(); ++i) {
    if (to[i] == -1 && !open) {
      open = &to[i];
      *open = 1;
    } else if (to[i] == 0 && !allow_zero && i < from.size()) {
      to[i] = from[i];
    } else if (to[i] < 0 || (to[i] == 0 && !allow_zero)) {
      fail("cannot reshape ", from, " to ", target);
    }
  }
  const int64_t count = mil::product(from), known = mil::product(to);
  if (open ? known == 0 || count % known != 0 : known != count) fail("cannot reshape ", from, " to ", target);
  if (open) *open = count / known;
  return to;
}

Emitter reshape(Node& node) {
  const IntsArgument target(node, "shape", 1);
  const bool allow_zero = node.flag("allowzero");
  return [=](Builder&, Inputs in) {
    return mil::reshape(in[0], resolve_target(in[0].shape(), target(in), allow_zero));
  };
}

Emitter flatten(Node& node) {
  const int64_t axis = node.integer("axis", 1);
  return [=](Builder&, Inputs in) {
    const int64_t rank = in[0].rank();
    return flatten_at(in[0], axis == rank ? rank : mil::wrap_axis(axis, rank));
  };
}

Emitter squeeze(Node& node) {
  const IntsArgument given_axes(node, "axes", 1);
  return [=](Builder&, Inputs in) {
    const Shape& from = in[0].shape();
    Ints axes = given_axes(in);
    for (int64_t& axis : axes) {
      axis = mil::wrap_axis(axis, in[0].rank());
      if (from[axis] != 1) fail("cannot squeeze axis ", axis, " of ", from, ": its size is not 1");
    }
    Shape to;
    for (int64_t i = 0; i < in[0].rank(); ++i) {
      if (axes.empty() ? from[i] != 1 : !axes.contains(i)) to.push_back(from[i]);
    }
    return mil::reshape(in[0], to);
  };
}

Emitter unsqueeze(Node& node) {
  const IntsArgument given_axes(node, "axes", 1);
  return [=](Builder&, Inputs in) {
    const Ints given = given_axes(in);
    const int64_t rank = in[0].rank() + static_cast<int64_t>(given.size());
    const Ints axes = distinct_axes(given, rank);
    const int64_t* next = in[0].shape().data();
    Shape to;
    for (int64_t i = 0; i < rank; ++i) to.push_back(axes.contains(i) ? 1 : *next++);
    return mil::reshape(in[0], to);
  };
}

const Operators kOperators{
    {"Flatten", flatten},     {"Identity", unary([](Value x) { return x; })},
    {"Reshape", reshape},     {"Shape", shape},
    {"Size", size},           {"Squeeze", squeeze},
    {"Unsqueeze", unsqueeze},
};

}  // namespace
}  // namespace coreml_ep::onnx
