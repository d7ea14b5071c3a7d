#include "plugin/provider.h"

#include "plugin/kernel.h"

namespace coreml_ep::plugin {
namespace {

// ONNX Runtime files a provider's options among the session's, under its name in lower case.
constexpr std::string_view kOptionPrefix = "ep.coremlpluginexecutionprovider.";

runtime::Log log_to(const OrtLogger* logger) {
  return [logger](runtime::Severity severity, const std::string& message) {
    constexpr OrtLoggingLevel kLevels[] = {ORT_LOGGING_LEVEL_VERBOSE, ORT_LOGGING_LEVEL_INFO,
                                           ORT_LOGGING_LEVEL_WARNING};
    succeeded(api().Logger_LogMessage(logger, kLevels[static_cast<int>(severity)], message.c_str(),
                                      "provider.cc", __LINE__, runtime::kProviderName));
  };
}

std::shared_ptr<runtime::Session> open_session(const OrtSessionOptions* options, const OrtLogger* logger) {
  const std::shared_ptr<OrtKeyValuePairs> entries(
      get<OrtKeyValuePairs*>(api().GetSessionOptionsConfigEntries, options), api().ReleaseKeyValuePairs);
  const char* const* keys = nullptr;
  const char* const* values = nullptr;
  size_t count = 0;
  api().GetKeyValuePairs(entries.get(), &keys, &values, &count);

  runtime::OptionList typed;
  bool inspect = false;
  for (size_t i = 0; i < count; ++i) {
    const std::string_view key = keys[i], value = values[i];
    if (key.starts_with(kOptionPrefix)) typed.emplace_back(key.substr(kOptionPrefix.size()), value);
    if (key == runtime::kInspectKey) inspect = value == "1";
    if (key == "ep.context_enable" && value == "1") {
      mil::fail("The Core ML provider writes no EPContext models. Fill its cache with `ort-coreml compile`, ",
                "or write a package with `ort-coreml export`.");
    }
  }
  return std::make_shared<runtime::Session>(runtime::Options(typed), inspect, log_to(logger));
}

}  // namespace

Provider::Provider(const OrtSessionOptions* options, const OrtLogger* logger)
    : OrtEp{kApiVersion}, session_(open_session(options, logger)) {
  GetName = [](const OrtEp*) noexcept -> const char* { return runtime::kProviderName; };
  GetCapability = [](OrtEp* self, const OrtGraph* graph, OrtEpGraphSupportInfo* support) noexcept {
    return guarded([&] { static_cast<Provider*>(self)->claim_nodes(graph, support); });
  };
  Compile = [](OrtEp* self, const OrtGraph** graphs, const OrtNode** fused_nodes, size_t count,
               OrtNodeComputeInfo** kernels, OrtNode**) noexcept {
    return guarded([&] { static_cast<Provider*>(self)->compile({graphs, count}, fused_nodes, kernels); });
  };
  ReleaseNodeComputeInfos = [](OrtEp*, OrtNodeComputeInfo** kernels, size_t count) noexcept {
    for (size_t i = 0; i < count; ++i) delete static_cast<Kernel*>(kernels[i]);
  };
  SetDynamicOptions = [](OrtEp* self, const char* const* keys, const char* const* values,
                         size_t count) noexcept {
    return guarded([&] {
      for (size_t i = 0; i < count; ++i) {
        if (std::string_view(keys[i]) == runtime::kTokenKey)
          static_cast<Provider*>(self)->session_->publish(values[i]);
      }
    });
  };
}

void Provider::claim_nodes(const OrtGraph* graph, OrtEpGraphSupportInfo* support) {
  if (awaits_inlining(graph)) return;
  const std::vector<const OrtNode*> nodes = nodes_of(graph);
  const OrtNodeFusionOptions fusion{.ort_version_supported = kApiVersion, .drop_constant_initializers = true};
  for (const std::vector<int>& group : session_->place(read_offer(graph))) {
    std::vector<const OrtNode*> members;
    for (const int node : group) members.push_back(nodes[node]);
    check(api().GetEpApi()->EpGraphSupportInfo_AddNodesToFuse(support, members.data(), members.size(),
                                                              &fusion));
  }
}

void Provider::compile(std::span<const OrtGraph*> graphs, const OrtNode** fused_nodes,
                       OrtNodeComputeInfo** kernels) {
  std::vector<std::unique_ptr<Kernel>> compiled;
  for (size_t i = 0; i < graphs.size(); ++i) {
    FusedGraph fused = read_fused(graphs[i], fused_nodes[i], weights_);
    compiled.push_back(
        std::make_unique<Kernel>(session_->compile(std::move(fused.graph)), std::move(fused.input_slots)));
  }
  for (size_t i = 0; i < graphs.size(); ++i) kernels[i] = compiled[i].release();
}

}  // namespace coreml_ep::plugin
