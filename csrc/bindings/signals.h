// Carries an exception from a Python signal handler, such as KeyboardInterrupt, out of a run. It cannot pass
// through ONNX Runtime, so the run fails and Python raises the exception in place of that failure.
#pragma once

#include <pybind11/pybind11.h>

namespace coreml_ep::bindings {

// Needs the GIL. Python raises `error` when it next runs on the main thread.
void raise_later(pybind11::object error);

// These are HostTable's `interrupted` and `run_failed`. They take the GIL if they need it.
bool handle_signals();
void raise_before_failure();

}  // namespace coreml_ep::bindings
