// The Python module is the sum of the files in this folder. Each adds its part through a Bindings object.
#pragma once

#include <pybind11/pybind11.h>

namespace coreml_ep::bindings {

// One of these at namespace scope. They run in no set order, so a default argument cannot be of another's
// class.
struct Bindings {
  explicit Bindings(void (*bind)(pybind11::module_& module));
};

}  // namespace coreml_ep::bindings
