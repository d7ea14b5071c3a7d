#include "bindings/call.h"

#include <pybind11/stl.h>

#include "bindings/module.h"

namespace coreml_ep::bindings {
namespace {

namespace py = pybind11;
using runtime::HostCaches;
using runtime::Passage;
using runtime::Shortcut;
using runtime::Staging;
using Arrays = Call::Arrays;
using Types = std::vector<mil::Type>;

// A constant output may have a type that NumPy lacks. It travels as a vector of bytes.
py::array new_array(const mil::Type& type) {
  if (mil::is_storage(type.dtype) || mil::bits_of(type.dtype) < 8)
    return py::array_t<uint8_t>(static_cast<py::ssize_t>(type.bytes()));
  const std::string name =
      is_float(type.dtype) ? mil::text("f", mil::size_of(type.dtype)) : mil::text(type.dtype);
  return {py::dtype(name), py::array::ShapeContainer(type.shape.begin(), type.shape.end())};
}

Arrays new_arrays(const Types& types) {
  Arrays arrays;
  for (const mil::Type& type : types) arrays.push_back(new_array(type));
  return arrays;
}

std::vector<void*> pointers(const Arrays& arrays, const Types& types) {
  if (arrays.size() != types.size())
    mil::fail("Expected ", types.size(), " arrays, not ", arrays.size(), ".");
  std::vector<void*> data;
  for (size_t i = 0; i < arrays.size(); ++i) {
    if (static_cast<size_t>(arrays[i].nbytes()) != types[i].bytes() ||
        !(arrays[i].flags() & py::array::c_style)) {
      mil::fail("Expected a contiguous array of ", types[i], ".");
    }
    data.push_back(const_cast<void*>(arrays[i].data()));
  }
  return data;
}

// Copies of what the CPU back end has written.
Arrays read_outputs(const Passage& passage, Passage::Sources inputs, Passage::Sources outputs) {
  Arrays arrays = new_arrays(passage.staging.outputs);
  passage.read(inputs, outputs, pointers(arrays, passage.staging.outputs));
  return arrays;
}

void bind_call(py::module_& module) {
  py::class_<Call>(module, "Call")
      .def("signature", &Call::signature, py::keep_alive<0, 1>())
      .def("run_on_cpu", &Call::run_on_cpu, py::call_guard<py::gil_scoped_release>())
      .def("run_reference", &Call::run_reference, py::call_guard<py::gil_scoped_release>())
      .def("try_on_cpu", &Call::try_on_cpu)
      .def("inputs", &Call::inputs)
      .def("outputs", &Call::outputs)
      .def("stage", &Call::stage)
      .def("deliver", &Call::deliver)
      .def("preview", &Call::preview)
      .def("write", &Call::write)
      .def("open_shortcut", &Call::open_shortcut);
  py::class_<Shortcut, std::shared_ptr<Shortcut>>(module, "Shortcut")
      .def("take_use",
           [](Shortcut& self) {
             const auto [runs, seconds] = self.take_use();
             return std::pair(runs, seconds);
           })
      .def("idle_seconds", &Shortcut::idle_seconds)
      .def("set_seconds_left", &Shortcut::set_seconds_left);
  module.def("describe_fault", runtime::describe_fault);
}

const Bindings kBindings(bind_call);

}  // namespace

void Call::end() {
  frame_ = nullptr;
  *built_ = {};
}

SignatureView Call::signature() const {
  return {[this] { return frame().signature; }, built_};
}

void Call::run_on_cpu() {
  (*run().run_on_cpu)(run().inputs, run().outputs);
  ran_on_cpu_ = true;
}

void Call::run_reference() {
  (*run().run_reference)(run().inputs, run().outputs);
  ran_on_cpu_ = true;
}

Arrays Call::inputs(const Staging& staging) const {
  const Types held = Passage{staging, *host()}.held_inputs();
  Arrays arrays = new_arrays(staging.inputs);
  for (size_t i = 0; i < arrays.size(); ++i) {
    const auto& [dtype, shape] = staging.inputs[i];
    if (arrays[i].size() == 0) continue;
    padding::crop(padding::prefix_layout(shape), held[i].shape, mil::size_of(dtype), run(staging).inputs[i],
                  arrays[i].mutable_data());
  }
  return arrays;
}

Arrays Call::outputs(const Staging& staging) const {
  return read_outputs({staging, *host()}, run(staging).inputs, run().outputs);
}

Arrays Call::try_on_cpu(const Staging& staging, const Arrays& inputs) const {
  const auto caches = host();
  const Passage passage{staging, *caches};
  const Types input_types = passage.held_inputs(), output_types = passage.held_outputs();
  const Arrays whole_inputs = new_arrays(input_types), whole_outputs = new_arrays(output_types);
  const auto given = pointers(inputs, staging.inputs), from = pointers(whole_inputs, input_types),
             to = pointers(whole_outputs, output_types);
  for (size_t i = 0; i < given.size(); ++i) {
    const auto& [dtype, shape] = staging.inputs[i];
    if (staging.inputs[i].count() == 0) continue;
    padding::spread(padding::prefix_layout(shape), input_types[i].shape, mil::size_of(dtype), given[i],
                    from[i]);
  }
  {
    const py::gil_scoped_release unlocked;
    (*run(staging).run_reference)(from, to);
  }
  return read_outputs(passage, from, to);
}

std::optional<std::string> Call::stage(const Staging& staging, const Arrays& buffers) const {
  return Passage{staging, *host()}.stage(run(staging).inputs, pointers(buffers, staging.buffers));
}

void Call::deliver(const Staging& staging, const Arrays& results) const {
  Passage{staging, *host()}.deliver(run(staging).inputs, pointers(results, staging.results), run().outputs,
                                    ran_on_cpu_);
}

Arrays Call::preview(const Staging& staging, const Arrays& results) const {
  Arrays outputs = new_arrays(staging.outputs);
  staging.deliver(run(staging).inputs, pointers(results, staging.results),
                  pointers(outputs, staging.outputs));
  return outputs;
}

void Call::write(const Staging& staging, const Arrays& outputs) const {
  Passage{staging, *host()}.write(run(staging).inputs, pointers(outputs, staging.outputs), run().outputs,
                                  ran_on_cpu_);
}

std::shared_ptr<Shortcut> Call::open_shortcut(const std::shared_ptr<native::Model>& model,
                                              const Staging& staging, double seconds) const {
  auto shortcut = std::make_shared<Shortcut>(model, staging, host(), seconds);
  run(staging).shortcut->set(shortcut);
  return shortcut;
}

std::shared_ptr<const HostCaches> Call::host() const {
  frame();
  if (auto known = built_->known->get()) return known;
  const py::gil_scoped_release unlocked;
  return signature().caches();
}

const Call::Frame& Call::frame() const {
  if (!frame_) mil::fail("This call has ended.");
  return *frame_;
}

const Call::Frame& Call::run() const {
  if (!frame().run_on_cpu) mil::fail("This call is not a run.");
  return frame();
}

const Call::Frame& Call::run(const Staging& staging) const {
  if (run().inputs.size() != staging.inputs.size() || run().outputs.size() != staging.outputs.size()) {
    mil::fail("This run is of another program.");
  }
  return run();
}

}  // namespace coreml_ep::bindings
