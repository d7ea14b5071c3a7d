#include "plugin/provider.h"

#include "plugin/compute.h"
#include "plugin/terminate_flag.h"
#include "runtime/compiled/package_writer.h"
#include "runtime/hidden_sessions.h"

namespace coreml_ep::plugin {
namespace {

namespace compiled = runtime::compiled;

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

std::shared_ptr<runtime::Session> open_session(const Configuration& configuration, const OrtLogger* logger) {
  const bool flush = configuration.flag("session.set_denormal_as_zero");
  return runtime::collected(std::make_shared<runtime::Session>(
      runtime::with_defaults(configuration.under(kOptionPrefix)), configuration.flag(runtime::kInspectKey),
      flush ? cpu::Denormals::flush : cpu::Denormals::keep, log_to(logger)));
}

bool weights_may_be_the_users(const Configuration& configuration) {
  return configuration.flag("session.use_ort_model_bytes_for_initializers") ||
         configuration.flag("session.use_external_initializer_file_buffers_directly");
}

void fuse(OrtEpGraphSupportInfo* support, const std::vector<const OrtNode*>& nodes, bool drop_constants) {
  const OrtNodeFusionOptions fusion{.ort_version_supported = kApiVersion,
                                    .drop_constant_initializers = drop_constants};
  check(api().GetEpApi()->EpGraphSupportInfo_AddNodesToFuse(support, nodes.data(), nodes.size(), &fusion));
}

// So that ONNX Runtime goes on to Compile, the first call whose error reaches the user.
void claim_any_node(const std::vector<const OrtNode*>& nodes, OrtEpGraphSupportInfo* support) {
  for (const OrtNode* node : nodes) {
    const char* owner = get<const char*>(api().Node_GetEpName, node);
    if (!owner || !*owner) return fuse(support, {node}, /*drop_constants=*/false);
  }
}

}  // namespace

Provider::Provider(const OrtSessionOptions* options, const OrtLogger* logger)
    : OrtEp{kApiVersion},
      configuration_(options),
      replaced_(options),
      weights_(!weights_may_be_the_users(configuration_)),
      reader_(configuration_) {
  try {
    if (configuration_.flag("ep.context_enable")) writer_.emplace(configuration_);
    session_ = open_session(configuration_, logger);
  } catch (const std::exception& error) {
    failure_ = error.what();
  }
  GetName = [](const OrtEp*) noexcept -> const char* { return runtime::kProviderName; };
  GetCapability = [](OrtEp* self, const OrtGraph* graph, OrtEpGraphSupportInfo* support) noexcept {
    return guarded([&] { static_cast<Provider*>(self)->claim_nodes(graph, support); });
  };
  Compile = [](OrtEp* self, const OrtGraph** graphs, const OrtNode** fused_nodes, size_t count,
               OrtNodeComputeInfo** infos, OrtNode** context_nodes) noexcept {
    return guarded(
        [&] { static_cast<Provider*>(self)->compile({graphs, count}, fused_nodes, infos, context_nodes); });
  };
  GetCompiledModelCompatibilityInfo = [](OrtEp* self, const OrtGraph*) noexcept {
    const auto& writer = static_cast<Provider*>(self)->writer_;
    return compatibility_info(writer && writer->has_packages());
  };
  ReleaseNodeComputeInfos = [](OrtEp*, OrtNodeComputeInfo** infos, size_t count) noexcept {
    for (size_t i = 0; i < count; ++i) delete static_cast<ComputeInfo*>(infos[i]);
  };
  SetDynamicOptions = [](OrtEp* self, const char* const* keys, const char* const* values,
                         size_t count) noexcept {
    return guarded([&] {
      for (size_t i = 0; i < count; ++i) {
        if (std::string_view(keys[i]) == runtime::kTokenKey)
          static_cast<Provider*>(self)->session().publish(values[i]);
      }
    });
  };
  OnRunStart = [](OrtEp* self, const OrtRunOptions* run_options) noexcept {
    return guarded([&] {
      static_cast<Provider*>(self)->session();  // there was no Compile if earlier providers took every node
      enter_run(run_options);
    });
  };
  OnRunEnd = [](OrtEp*, const OrtRunOptions*, bool) noexcept { return guarded(leave_run); };
}

runtime::Session& Provider::session() const {
  if (!session_) mil::fail(failure_);
  return *session_;
}

void Provider::claim_nodes(const OrtGraph* graph, OrtEpGraphSupportInfo* support) {
  if (awaits_inlining(graph)) return;
  const std::vector<const OrtNode*> nodes = nodes_of(graph);
  if (!session_) return claim_any_node(nodes, support);
  // ONNX Runtime writes no EPContext node into a body. It stays as it is, and is compiled when it is opened.
  const bool is_body = get<const OrtNode*>(api().Graph_GetParentNode, graph) != nullptr;
  if (is_body && (writer_ || configuration_.flag("session.disable_model_compile"))) return;

  // The schema of EPContext has no sparse inputs.
  runtime::Offer offer = read_offer(graph, replaced_, /*splits_sparse=*/!writer_);
  std::vector<std::vector<int>> groups;
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (!offer.providers[i].empty() || !is_context_node(nodes[i])) continue;
    offer.providers[i] = runtime::kProviderName;
    groups.push_back({static_cast<int>(i)});
  }
  std::ranges::move(session_->place(offer), std::back_inserter(groups));
  if (writer_) writer_->note_what_stays(offer.graph, groups);
  for (const std::vector<int>& group : groups) {
    std::vector<const OrtNode*> members;
    for (const int node : group) members.push_back(nodes[node]);
    // ONNX Runtime passes a replaced weight to a run only if it keeps all of the partition's weights.
    const auto needs_weights = [&](const OrtNode* node) { return reads_replaced_weight(node, replaced_); };
    fuse(support, members, /*drop_constants=*/std::ranges::none_of(members, needs_weights));
  }
}

void Provider::compile(std::span<const OrtGraph*> graphs, const OrtNode** fused_nodes,
                       OrtNodeComputeInfo** infos, OrtNode** context_nodes) {
  runtime::Session& state = session();
  const std::filesystem::path model = get<const char*>(api().Graph_GetModelPath, graphs[0]);
  weights_.enter(graphs[0]);
  std::vector<const OrtNode*> compiled_ahead;  // by graph: its one node, or null
  for (const OrtGraph* graph : graphs) {
    const OrtNode* first = nodes_of(graph).front();
    compiled_ahead.push_back(is_context_node(first) ? first : nullptr);
  }
  reader_.open(compiled_ahead, model);

  std::vector<std::unique_ptr<ComputeInfo>> made;
  std::vector<compiled::StoredPartition> to_write;
  for (size_t i = 0; i < graphs.size(); ++i) {
    FusedGraph fused = read_fused(graphs[i], fused_nodes[i], weights_, replaced_);
    std::vector<compiled::Package> packages;
    if (compiled_ahead[i]) packages = reader_.unfold(compiled_ahead[i], fused, replaced_);
    if (writer_) to_write.push_back({fused.graph});
    const auto partition = state.compile(std::move(fused.graph));
    if (writer_) {
      if (packages.empty()) packages = compiled::write_packages(session_, state.partitions().size() - 1);
      to_write.back().packages = packages;
    }
    if (!packages.empty()) partition->use_packages(std::make_shared<compiled::Packages>(std::move(packages)));
    made.push_back(std::make_unique<ComputeInfo>(partition, Slots{fused.input_slots, fused.output_slots},
                                                 /*prepares=*/!configuration_.flag(runtime::kInspectKey)));
  }
  reader_.close();
  if (writer_) writer_->write(to_write, fused_nodes, model, context_nodes);
  for (size_t i = 0; i < graphs.size(); ++i) infos[i] = made[i].release();
}

}  // namespace coreml_ep::plugin
