// What the builders of several files share: table rows for operators without attributes,
// arguments that moved from an attribute to an input, and types that MIL's arithmetic lacks.
#pragma once

#include "mil/ops/elementwise.h"
#include "onnx/node.h"

namespace coreml_ep::onnx {

// An operator without attributes. `function` takes its one or two inputs, or the list of them.
NodeBuilder unary(Value (*function)(Value x));
NodeBuilder binary(Value (*function)(Value x, Value y));
NodeBuilder unary(const mil::Unary& op);
NodeBuilder binary(const mil::Binary& op);
NodeBuilder of_inputs(Value (*function)(Inputs in));

// A list of integers that old opsets give as an attribute and new ones as an input.
class IntsArgument {
 public:
  IntsArgument(Node& node, std::string_view attribute, size_t input);
  Ints operator()(Inputs in) const { return in[input_] ? in[input_].ints() : attribute_; }

 private:
  Ints attribute_;
  size_t input_;
};

// Counts negative axes from the end, keeping their order. Fails if one is out of range or repeated.
Ints distinct_axes(const Ints& axes, int64_t rank);

// The matrix whose rows span the axes from `axis` on, where 0 <= axis <= rank.
Value flatten_at(Value x, int64_t axis);

// An integer tensor as fp32; a float one unchanged.
inline Value as_float(Value x) { return mil::is_float(x.dtype()) ? x : mil::cast(x, DType::fp32); }

}  // namespace coreml_ep::onnx
