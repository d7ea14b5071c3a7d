// Runs sessions on the statically linked provider for remote_runs.py, which holds the tests.
// Requests come on standard input and answers leave on standard output, as 64-bit numbers and sized strings.
#include <onnxruntime_cxx_api.h>
#include <onnxruntime_ep_coreml.h>

#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

namespace {

int64_t read_number() {
  int64_t number = 0;
  if (std::fread(&number, sizeof number, 1, stdin) != 1) std::_Exit(0);
  return number;
}

std::string read_text() {
  std::string text(read_number(), '\0');
  if (std::fread(text.data(), 1, text.size(), stdin) != text.size()) std::_Exit(1);
  return text;
}

std::vector<std::string> read_texts() {
  std::vector<std::string> texts(read_number());
  for (std::string& text : texts) text = read_text();
  return texts;
}

void write_number(int64_t number) { std::fwrite(&number, sizeof number, 1, stdout); }

void write_text(std::string_view text) {
  write_number(std::ssize(text));
  std::fwrite(text.data(), 1, text.size(), stdout);
}

std::vector<const char*> pointers(const std::vector<std::string>& texts) {
  std::vector<const char*> result;
  for (const std::string& text : texts) result.push_back(text.c_str());
  return result;
}

Ort::Value read_tensor() {
  const auto type = static_cast<ONNXTensorElementDataType>(read_number());
  std::vector<int64_t> shape(read_number());
  for (int64_t& size : shape) size = read_number();
  const std::string bytes = read_text();
  auto tensor =
      Ort::Value::CreateTensor(Ort::AllocatorWithDefaultOptions(), shape.data(), shape.size(), type);
  bytes.copy(static_cast<char*>(tensor.GetTensorMutableRawData()), bytes.size());
  return tensor;
}

void write_tensor(const Ort::Value& tensor) {
  const auto info = tensor.GetTensorTypeAndShapeInfo();
  write_number(info.GetElementType());
  write_number(static_cast<int64_t>(info.GetDimensionsCount()));
  for (const int64_t size : info.GetShape()) write_number(size);
  write_text({static_cast<const char*>(tensor.GetTensorRawData()), tensor.GetTensorSizeInBytes()});
}

// Answers with the number of the provider's partitions.
Ort::Session open(Ort::Env& env) {
  const std::string model = read_text();
  Ort::SessionOptions options;
  options.SetGraphOptimizationLevel(static_cast<GraphOptimizationLevel>(read_number()));
  options.SetIntraOpNumThreads(static_cast<int>(read_number()));
  options.AddConfigEntry("session.record_ep_graph_assignment_info", "1");
  options.AddConfigEntry("session.intra_op.allow_spinning", "0");
  const std::vector<std::string> keys = read_texts(), values = read_texts();
  Ort::ThrowOnError(OrtCoreMLPlugin_Append(OrtGetApiBase(), env, options, pointers(keys).data(),
                                           pointers(values).data(), keys.size()));
  Ort::Session session(env, model.data(), model.size(), options);
  int64_t partitions = 0;
  for (const auto& subgraph : session.GetEpGraphAssignmentInfo()) {
    partitions += subgraph.GetEpName() == ORT_COREML_EP_NAME;
  }
  write_text("");
  write_number(partitions);
  return session;
}

void run(Ort::Session& session) {
  const std::vector<std::string> output_names = read_texts(), input_names = read_texts();
  std::vector<Ort::Value> inputs;
  for (size_t i = 0; i < input_names.size(); ++i) inputs.push_back(read_tensor());
  const auto outputs = session.Run({}, pointers(input_names).data(), inputs.data(), inputs.size(),
                                   pointers(output_names).data(), output_names.size());
  write_text("");
  for (const Ort::Value& output : outputs) write_tensor(output);
}

}  // namespace

// Every answer starts with an error message, which is empty on success.
int main() {
  Ort::Env env(ORT_LOGGING_LEVEL_FATAL);
  env.DisableTelemetryEvents();
  Ort::Session session(nullptr);
  const char* instruction_set = OrtCoreMLPlugin_InstructionSet();
  write_text(instruction_set ? instruction_set : "none");
  while (std::fflush(stdout) == 0) {
    try {
      if (read_text() == "open") {
        session = open(env);
      } else {
        run(session);
      }
    } catch (const std::exception& error) {
      write_text(error.what());
    }
  }
}
