// Programs as Python sees them: read op by op, built by op name, legalised, and run on the CPU kernels.
// mil::Program is bound with a shared_ptr holder, and Python never changes one.
#pragma once

#include "mil/program.h"

namespace coreml_ep::bindings {

// A copy of what a mil::Value says, which may outlive its program.
struct ValueView {
  int id;
  mil::Type type;
  mil::ConstantRef constant;

  explicit ValueView(mil::Value value) : id(value.id()), type(value.type()), constant(value.constant()) {}
};

}  // namespace coreml_ep::bindings
