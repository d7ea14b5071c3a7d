#include "bindings/signals.h"

#include <atomic>
#include <chrono>

#include "bindings/module.h"

namespace coreml_ep::bindings {
namespace {

namespace py = pybind11;
using Clock = std::chrono::steady_clock;

// Taking the GIL costs 1 µs, but up to 5 ms while another thread computes in Python.
constexpr std::chrono::milliseconds kPollInterval{200};

unsigned long main_thread = 0;
std::atomic<bool> is_pending = false;

bool on_main_thread() { return PyThread_get_thread_ident() == main_thread && Py_IsInitialized(); }

int raise_pending(void* pending) {
  is_pending = false;
  const auto error = py::reinterpret_steal<py::object>(static_cast<PyObject*>(pending));
  py::set_error(py::type::handle_of(error), error);
  return -1;
}

Py_tracefunc displaced_profiler = nullptr;

int raise_once(PyObject* displaced_argument, PyFrameObject*, int, PyObject*) {
  const auto kept_alive = py::reinterpret_borrow<py::object>(displaced_argument);
  PyEval_SetProfile(displaced_profiler, displaced_argument);
  return Py_MakePendingCalls();
}

void find_main_thread(py::module_&) {
  main_thread = py::module_::import("threading").attr("main_thread")().attr("ident").cast<unsigned long>();
}

const Bindings kSignals(find_main_thread);

}  // namespace

void raise_later(py::object error) {
  if (Py_AddPendingCall(raise_pending, error.release().ptr()) == 0) is_pending = true;
}

bool handle_signals() {
  if (!on_main_thread()) return false;
  if (is_pending) return true;
  static Clock::time_point next;
  const auto now = Clock::now();
  if (now < next) return false;
  next = now + kPollInterval;
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) raise_later(py::error_already_set().value());
  return is_pending;
}

// Python makes no pending call while an exception unwinds, so `except KeyboardInterrupt` would see ONNX
// Runtime's error. It does call a profile function as each frame ends, and that one's error takes over.
void raise_before_failure() {
  if (!is_pending || !on_main_thread()) return;
  const py::gil_scoped_acquire gil;
  const PyThreadState& thread = *PyThreadState_Get();
  if (thread.c_profilefunc == raise_once) return;
  displaced_profiler = thread.c_profilefunc;
  const auto argument = py::reinterpret_borrow<py::object>(thread.c_profileobj);
  PyEval_SetProfile(raise_once, argument.ptr());
}

}  // namespace coreml_ep::bindings
