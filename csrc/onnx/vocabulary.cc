#include "onnx/vocabulary.h"

#include "mil/ops/tensor.h"

namespace coreml_ep::onnx {

NodeBuilder unary(Value (*function)(Value x)) {
  return [=](Node&) -> Emitter { return [=](Builder&, Inputs in) { return function(in[0]); }; };
}

NodeBuilder binary(Value (*function)(Value x, Value y)) {
  return [=](Node&) -> Emitter { return [=](Builder&, Inputs in) { return function(in[0], in[1]); }; };
}

NodeBuilder unary(const mil::Unary& op) {
  return [&op](Node&) -> Emitter { return [&op](Builder&, Inputs in) { return op(in[0]); }; };
}

NodeBuilder binary(const mil::Binary& op) {
  return [&op](Node&) -> Emitter { return [&op](Builder&, Inputs in) { return op(in[0], in[1]); }; };
}

NodeBuilder of_inputs(Value (*function)(Inputs in)) {
  return [=](Node&) -> Emitter { return [=](Builder&, Inputs in) { return function(in); }; };
}

IntsArgument::IntsArgument(Node& node, std::string_view attribute, size_t input)
    : attribute_(node.ints(attribute)), input_(input) {
  node.needs_value(input);
}

Ints distinct_axes(const Ints& axes, int64_t rank) {
  Ints wrapped;
  for (const int64_t axis : axes) {
    const int64_t index = mil::wrap_axis(axis, rank);
    if (wrapped.contains(index)) fail("the axes ", axes, " name axis ", index, " twice");
    wrapped.push_back(index);
  }
  return wrapped;
}

Value flatten_at(Value x, int64_t axis) {
  return mil::reshape(x, {mil::product(x.shape().first(axis)), mil::product(x.shape().from(axis))});
}

}  // namespace coreml_ep::onnx
