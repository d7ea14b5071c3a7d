// Runs a model on the provider from C, and prints its first output: run_model MODEL.onnx [BACKEND]
// The model has one float input, which is filled with a pattern. A size that it leaves open is 1.
#include <onnxruntime_ep_coreml.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { kMaxRank = 16 };

static const OrtApi* ort;

static void fail(const char* message) {
  fprintf(stderr, "%s\n", message);
  exit(1);
}

static void check(OrtStatus* status) {
  if (status) fail(ort->GetErrorMessage(status));
}

static void add_provider(OrtEnv* env, OrtSessionOptions* options, const char* backend) {
  check(ort->RegisterExecutionProviderLibrary(env, ORT_COREML_EP_NAME, PLUGIN_PATH));
  const OrtEpDevice* const* devices;
  size_t count;
  check(ort->GetEpDevices(env, &devices, &count));
  for (size_t i = 0; i < count; ++i) {
    if (strcmp(ort->EpDevice_EpName(devices[i]), ORT_COREML_EP_NAME) != 0) continue;
    const char* key = ORT_COREML_OPTION_BACKEND;
    check(ort->SessionOptionsAppendExecutionProvider_V2(options, env, &devices[i], 1, &key, &backend, 1));
    return;
  }
  fail("The plugin offers no device.");
}

static float* floats_of(OrtValue* tensor, size_t* count) {
  OrtTensorTypeAndShapeInfo* info;
  ONNXTensorElementDataType type;
  float* data;
  check(ort->GetTensorTypeAndShape(tensor, &info));
  check(ort->GetTensorElementType(info, &type));
  check(ort->GetTensorShapeElementCount(info, count));
  ort->ReleaseTensorTypeAndShapeInfo(info);
  if (type != ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT) fail("This example prints only floats.");
  check(ort->GetTensorMutableData(tensor, (void**)&data));
  return data;
}

static OrtValue* make_input(const OrtSession* session, OrtAllocator* allocator) {
  OrtTypeInfo* type;
  const OrtTensorTypeAndShapeInfo* info;
  int64_t shape[kMaxRank];
  size_t rank, count;
  check(ort->SessionGetInputTypeInfo(session, 0, &type));
  check(ort->CastTypeInfoToTensorInfo(type, &info));
  if (!info) fail("This example feeds only a tensor.");
  check(ort->GetDimensionsCount(info, &rank));
  if (rank > kMaxRank) fail("The input has too many axes.");
  check(ort->GetDimensions(info, shape, rank));
  ort->ReleaseTypeInfo(type);
  for (size_t i = 0; i < rank; ++i) shape[i] = shape[i] < 0 ? 1 : shape[i];

  OrtValue* input;
  check(ort->CreateTensorAsOrtValue(allocator, shape, rank, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &input));
  float* data = floats_of(input, &count);
  for (size_t i = 0; i < count; ++i) data[i] = (float)(i % 17) / 8 - 1;
  return input;
}

static void run(OrtSession* session) {
  OrtAllocator* allocator;
  char *input_name, *output_name;
  check(ort->GetAllocatorWithDefaultOptions(&allocator));
  check(ort->SessionGetInputName(session, 0, allocator, &input_name));
  check(ort->SessionGetOutputName(session, 0, allocator, &output_name));
  OrtValue *input = make_input(session, allocator), *output = NULL;
  check(ort->Run(session, NULL, (const char* const*)&input_name, (const OrtValue* const*)&input, 1,
                 (const char* const*)&output_name, 1, &output));

  size_t count;
  const float* data = floats_of(output, &count);
  for (size_t i = 0; i < count; ++i) printf("%.7g\n", data[i]);
  ort->ReleaseValue(output);
  ort->ReleaseValue(input);
  check(ort->AllocatorFree(allocator, output_name));
  check(ort->AllocatorFree(allocator, input_name));
}

int main(int argc, char** argv) {
  if (argc < 2 || argc > 3) fail("Usage: run_model MODEL.onnx [CPU|XNNPACK]");
  ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
  if (!ort) fail("This ONNX Runtime is older than its header.");

  OrtEnv* env;
  OrtSessionOptions* options;
  OrtSession* session;
  check(ort->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "run_model", &env));
  check(ort->DisableTelemetryEvents(env));
  check(ort->CreateSessionOptions(&options));
  add_provider(env, options, argc == 3 ? argv[2] : "CPU");
  // With this, a node that the provider does not take is an error. Leave it out for other models.
  check(ort->AddSessionConfigEntry(options, "session.disable_cpu_ep_fallback", "1"));
  check(ort->CreateSession(env, argv[1], options, &session));
  run(session);
  ort->ReleaseSession(session);
  ort->ReleaseSessionOptions(options);
  ort->ReleaseEnv(env);
  return 0;
}
