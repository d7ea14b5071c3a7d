// Copies ONNX Runtime's graphs, which live for one call, into the plain form that the rest of the code reads.
#pragma once

#include "plugin/api.h"
#include "plugin/replaced_weights.h"
#include "plugin/weights.h"
#include "runtime/session.h"

namespace coreml_ep::plugin {

std::vector<const OrtNode*> nodes_of(const OrtGraph* graph);

// Whether the graph is the body of a function such as SequenceMap. ONNX Runtime inlines the function after
// offering its body, which it cannot do once nodes are fused; then it offers the result again.
bool awaits_inlining(const OrtGraph* graph);

bool reads_replaced_weight(const OrtNode* node, ReplacedWeights& replaced);

// For the capability check. It reads no weights. A sparse input that is not split has no type.
runtime::Offer read_offer(const OrtGraph* graph, ReplacedWeights& replaced, bool splits_sparse);

struct FusedGraph {
  onnx::Graph graph;                 // with the fused node's outputs, and its inputs that are not constant
  std::vector<size_t> input_slots;   // where each of those inputs stands among the fused node's
  std::vector<size_t> output_slots;  // likewise
};
FusedGraph read_fused(const OrtGraph* graph, const OrtNode* fused_node, Weights& weights,
                      ReplacedWeights& replaced);

// The elements stay ONNX Runtime's.
runtime::Tensor view_of(const OrtValue* value);

}  // namespace coreml_ep::plugin
