// The execution provider of one session, as ONNX Runtime sees it: a thin shell around runtime::Session.
#pragma once

#include "plugin/graph_reader.h"

namespace coreml_ep::plugin {

class Provider : public OrtEp {
 public:
  // Fails if the options are invalid.
  Provider(const OrtSessionOptions* options, const OrtLogger* logger);

 private:
  void claim_nodes(const OrtGraph* graph, OrtEpGraphSupportInfo* support);
  void compile(std::span<const OrtGraph*> graphs, const OrtNode** fused_nodes, OrtNodeComputeInfo** kernels);

  std::shared_ptr<runtime::Session> session_;
  Weights weights_;
};

}  // namespace coreml_ep::plugin
