#include "plugin/compute.h"

#include "cpu/machine/lent_pool.h"
#include "plugin/graph_reader.h"
#include "plugin/sparse_input.h"
#include "plugin/terminate_flag.h"

namespace coreml_ep::plugin {
namespace {

class KernelContext final : public runtime::RunContext {
 public:
  KernelContext(OrtKernelContext* context, const Slots& slots, const onnx::Graph& graph)
      : context_(context), slots_(slots), graph_(graph) {}

  runtime::Tensor input(size_t index) const override {
    const auto* value = get<const OrtValue*>(api().KernelContext_GetInput, context_, slots_.inputs[index]);
    if (!value) mil::fail("Input ", index, " of a partition has no value.");
    const auto part = graph_.values[graph_.inputs[index]].sparse_part;
    return part ? view_of(value, *part) : view_of(value);
  }

  void* allocate_output(size_t index, const mil::Shape& shape) const override {
    auto* value = get<OrtValue*>(api().KernelContext_GetOutput, context_, slots_.outputs[index], shape.data(),
                                 shape.size());
    return get<void*>(api().GetTensorMutableData, value);
  }

  cpu::HostPool pool() const override {
    return {context_, [](void* context, void (*task)(void*, size_t), size_t count, void* data) {
              check(api().KernelContext_ParallelFor(static_cast<OrtKernelContext*>(context), task, count, 0,
                                                    data));
            }};
  }

  const bool* terminate_flag() const override { return plugin::terminate_flag(); }

 private:
  OrtKernelContext* context_;
  const Slots& slots_;
  const onnx::Graph& graph_;
};

}  // namespace

ComputeInfo::ComputeInfo(std::shared_ptr<runtime::Partition> partition, Slots slots, bool prepares)
    : OrtNodeComputeInfo{kApiVersion},
      partition_(std::move(partition)),
      slots_(std::move(slots)),
      prepares_(prepares) {
  // By this call ONNX Runtime has let go of the initializers, so packing one frees it.
  CreateState = [](OrtNodeComputeInfo* self, OrtNodeComputeContext*, void** state) -> OrtStatus* {
    *state = self;
    const auto& info = *static_cast<ComputeInfo*>(self);
    return info.prepares_ ? guarded([&] { info.partition_->prepare(); }) : nullptr;
  };
  Compute = [](OrtNodeComputeInfo* self, void*, OrtKernelContext* context) {
    const auto& info = *static_cast<ComputeInfo*>(self);
    use_api(info.host_);
    return guarded([&] {
      const KernelContext run(context, info.slots_, info.partition_->importer().graph());
      const cpu::LentPool for_packing(run.pool());
      info.partition_->run(run);
    });
  };
  ReleaseState = [](OrtNodeComputeInfo*, void*) {};
}

}  // namespace coreml_ep::plugin
