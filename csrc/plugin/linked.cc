// The entry points for apps that link the provider. ONNX Runtime can register only a library that it loads,
// but a session takes any device that a factory offers, so we ask our factory as ONNX Runtime would.
#include <map>

#include "cpu/machine/isa.h"
#include "mil/error.h"
#include "mil/mutex.h"
#include "onnxruntime_ep_coreml.h"
#include "plugin/api.h"

extern "C" OrtStatus* CreateEpFactories(const char* name, const OrtApiBase* base, const OrtLogger* logger,
                                        OrtEpFactory** factories, size_t room, size_t* count);

namespace coreml_ep::plugin {
namespace {

const OrtHardwareDevice* processor_of(const OrtEnv* env) {
  const OrtEpDevice* const* devices = nullptr;
  size_t count = 0;
  check(api().GetEpDevices(env, &devices, &count));
  for (size_t i = 0; i < count; ++i) {
    const OrtHardwareDevice* hardware = api().EpDevice_Device(devices[i]);
    if (api().HardwareDevice_Type(hardware) == OrtHardwareDeviceType_CPU) return hardware;
  }
  mil::fail("This ONNX Runtime lists no CPU device for the Core ML provider to stand on.");
}

// Sessions point at it, so it is never released.
const OrtEpDevice* device_on(const OrtHardwareDevice* hardware, OrtEpFactory* factory) {
  static mil::Mutex mutex;
  static std::map<const OrtHardwareDevice*, OrtEpDevice*> devices;
  const std::scoped_lock lock(mutex);
  OrtEpDevice*& device = devices[hardware];
  if (!device) get<size_t>(factory->GetSupportedDevices, factory, &hardware, 1, &device, 1);
  return device;
}

}  // namespace
}  // namespace coreml_ep::plugin

OrtStatus* OrtCoreMLPlugin_Append(const OrtApiBase* base, OrtEnv* env, OrtSessionOptions* options,
                                  const char* const* keys, const char* const* values, size_t count) {
  using namespace coreml_ep::plugin;
  OrtEpFactory* factory = nullptr;
  size_t factories = 0;
  if (OrtStatus* status = CreateEpFactories(ORT_COREML_EP_NAME, base, nullptr, &factory, 1, &factories)) {
    return status;
  }
  return guarded([&] {
    const OrtEpDevice* device = device_on(processor_of(env), factory);
    check(api().SessionOptionsAppendExecutionProvider_V2(options, env, &device, 1, keys, values, count));
  });
}

const char* OrtCoreMLPlugin_InstructionSet() {
  try {
    static const std::string name(coreml_ep::cpu::features().name);
    return name.c_str();
  } catch (const std::exception&) {
    return nullptr;
  }
}
