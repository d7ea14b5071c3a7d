// Each node gets the lowest level that its inputs allow. The nodes that we take at one level form a
// partition, which runs after the other nodes of that level and before those of the next. A level is entered
// only by a chain of dependencies through all lower ones, so no grouping of the same nodes has fewer
// partitions.
#include "placement/placement.h"

#include <algorithm>
#include <climits>

#include "onnx/claim.h"
#include "placement/exclusions.h"
#include "placement/worth.h"

namespace coreml_ep::placement {
namespace {

using onnx::Graph;
using onnx::GraphNode;
using onnx::GraphValue;
using onnx::Need;

// What must be known to compute a node's outputs while its partition is specialised, from least to most.
enum class Origin : uint8_t {
  constants,
  shapes,
  key,   // shape-like inputs of the partition, whose values then tell its programs apart
  data,  // it cannot be done
};

struct NodeState {
  bool taken = false;
  bool random = false;
  std::vector<Need> needs;
  int level = 0;
  Origin origin = Origin::data;
  // What raised the level: a node that we leave out, or this node itself because it needs `awaited`.
  int raised_by = -1;
  int awaited = -1;
};

template <class Visit>
void for_each_read(const GraphNode& node, const Visit& visit) {
  for (const auto* values : {&node.inputs, &node.implicit_inputs}) {
    for (const int value : *values) {
      if (value >= 0) visit(value);
    }
  }
}

class Placer {
 public:
  Placer(const Graph& graph, const Policy& policy)
      : graph_(graph), policy_(policy), states_(graph.nodes.size()), producer_(graph.values.size(), -1) {
    for (int n = 0; n < node_count(); ++n) {
      for (const int value : graph.nodes[n].outputs) {
        if (value >= 0) producer_[value] = n;
      }
    }
  }

  Placement place(const std::vector<bool>& assigned) {
    for (int n = 0; n < node_count(); ++n) check(n, assigned[n]);
    leave_constants_of_refused_nodes();
    for (int n = 0; n < node_count(); ++n) {
      set_level(n);
      if (states_[n].taken) states_[n].origin = origin_of(n);
    }
    std::vector<Piece> levels = boundaries();
    sink_tables();
    for (int n = 0; n < node_count(); ++n) {
      if (states_[n].taken) levels[states_[n].level].nodes.push_back(n);
    }
    keep_worthy(levels);
    std::ranges::sort(result_.refusals, {}, &Refusal::node);
    return std::move(result_);
  }

 private:
  int node_count() const { return static_cast<int>(graph_.nodes.size()); }

  void refuse(int n, Cause cause, std::string reason) {
    states_[n].taken = false;
    result_.refusals.push_back({n, cause, std::move(reason)});
  }

  const GraphValue* dynamic_input(const GraphNode& node) const {
    for (const int index : node.inputs) {
      if (index < 0) continue;
      const GraphValue& value = graph_.values[index];
      if (!value.shape || value.shape->contains(-1)) return &value;
    }
    return nullptr;
  }

  void check(int n, bool assigned) {
    const GraphNode& node = graph_.nodes[n];
    if (assigned) return refuse(n, Cause::assigned, "a provider that is earlier in the list took it");
    if (policy_.is_body && !policy_.enable_on_bodies) {
      return refuse(n, Cause::option, "it is in the body of an If, Loop or Scan, and EnableOnSubgraphs is 0");
    }
    if (const auto reason = never_taken(graph_, node)) return refuse(n, Cause::unsupported, *reason);
    onnx::Claim claim(graph_, node);
    if (!claim.emit) return refuse(n, Cause::unsupported, std::move(claim.refusal));
    if (const GraphValue* input = policy_.require_static_shapes ? dynamic_input(node) : nullptr) {
      return refuse(n, Cause::option,
                    "its input " + input->name + " has no fixed shape, and RequireStaticInputShapes is 1");
    }
    states_[n] = {.taken = true, .random = claim.random, .needs = std::move(claim.needs)};
  }

  // A node that prepares a weight for ONNX Runtime would otherwise push its consumer past a partition.
  void leave_constants_of_refused_nodes() {
    std::vector<bool> constant(node_count());
    for (int n = 0; n < node_count(); ++n) {
      bool all = states_[n].taken && !states_[n].random;
      for_each_read(graph_.nodes[n], [&](int value) {
        all = all && (producer_[value] < 0 ? graph_.values[value].is_constant : constant[producer_[value]]);
      });
      constant[n] = all;
    }
    std::vector<bool> read_by_us(node_count()), read_by_others(node_count());
    for (int n = node_count() - 1; n >= 0; --n) {
      if (constant[n] && read_by_others[n] && !read_by_us[n]) {
        refuse(n, Cause::trivial, "it only prepares a constant for nodes that stay there");
      }
      auto& read = states_[n].taken ? read_by_us : read_by_others;
      for_each_read(graph_.nodes[n], [&](int value) {
        if (producer_[value] >= 0) read[producer_[value]] = true;
      });
    }
  }

  void set_level(int n) {
    const GraphNode& node = graph_.nodes[n];
    NodeState& state = states_[n];
    const auto raise = [&](int level, int by, int awaited) {
      if (level <= state.level) return;
      state.level = level;
      state.raised_by = by;
      state.awaited = awaited;
    };
    for_each_read(node, [&](int value) {
      if (producer_[value] < 0) return;
      const NodeState& source = states_[producer_[value]];
      if (source.taken && !state.taken) return raise(source.level + 1, n, -1);
      raise(source.level, source.raised_by, source.awaited);
    });
    for (size_t i = 0; state.taken && i < node.inputs.size(); ++i) {
      const int value = node.inputs[i];
      if (value < 0 || producer_[value] < 0 || state.needs[i] != Need::value) continue;
      const NodeState& source = states_[producer_[value]];
      if (source.taken && source.origin == Origin::data) raise(source.level + 1, n, value);
    }
  }

  // The origin of a value, as the partition at `level` sees it.
  Origin origin_at(int index, int level) const {
    const GraphValue& value = graph_.values[index];
    if (value.is_constant) return Origin::constants;
    const int producer = producer_[index];
    if (producer >= 0 && states_[producer].taken) {
      const NodeState& source = states_[producer];
      if (source.level == level || source.origin <= Origin::shapes) return source.origin;
    }
    // Shape inference gives up behind control flow, where integers of unknown rank are mostly sizes.
    const bool lost_its_rank = !value.shape && (producer >= 0 || policy_.is_body) &&
                               onnx::dtype_of_onnx(value.onnx_type) == mil::DType::int64;
    return is_shape_like(value) || lost_its_rank ? Origin::key : Origin::data;
  }

  Origin origin_of(int n) const {
    const GraphNode& node = graph_.nodes[n];
    const NodeState& state = states_[n];
    if (state.random) return Origin::data;
    Origin origin = Origin::constants;
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (node.inputs[i] < 0) continue;
      const Origin most = state.needs[i] == Need::shape   ? Origin::shapes
                          : state.needs[i] == Need::value ? Origin::key
                                                          : Origin::data;
      origin = std::max(origin, std::min(most, origin_at(node.inputs[i], state.level)));
    }
    return origin == Origin::key && !outputs_may_be_shape_like(node) ? Origin::data : origin;
  }

  bool outputs_may_be_shape_like(const GraphNode& node) const {
    return std::ranges::all_of(
        node.outputs, [&](int value) { return value < 0 || may_be_shape_like(graph_.values[value]); });
  }

  Boundary boundary_of(const NodeState& state) const {
    const GraphNode& node = graph_.nodes[state.raised_by];
    const std::string label = mil::text(node.name, " (", node.op_type, ")");
    if (state.awaited < 0) {
      return {state.raised_by, /*data_decides_shape=*/false,
              "it waits for " + label + ", which stays with ONNX Runtime"};
    }
    return {state.raised_by, /*data_decides_shape=*/true,
            mil::text(label, " needs the value of ", graph_.values[state.awaited].name,
                      " to know its shape, and that is computed from the data")};
  }

  // An empty piece for each level, with the reason why it is not the one before.
  std::vector<Piece> boundaries() const {
    std::vector<Piece> levels;
    for (const NodeState& state : states_) {
      if (state.level >= static_cast<int>(levels.size())) levels.resize(state.level + 1);
      if (state.taken && state.level > 0 && !levels[state.level].boundary) {
        levels[state.level].boundary = boundary_of(state);
      }
    }
    return levels;
  }

  // Weights, masks and position tables move to their first consumer, where they fold into constants. At their
  // lowest level they would be copied out of one partition and into another on every run.
  void sink_tables() {
    std::vector<int> latest(node_count(), INT_MAX);
    for (int n = node_count() - 1; n >= 0; --n) {
      NodeState& state = states_[n];
      const bool is_table = state.origin == Origin::constants ||
                            (state.origin == Origin::shapes && !outputs_may_be_shape_like(graph_.nodes[n]));
      if (state.taken && is_table && latest[n] != INT_MAX) state.level = std::max(state.level, latest[n]);
      for_each_read(graph_.nodes[n], [&](int value) {
        if (producer_[value] < 0) return;
        latest[producer_[value]] = std::min(latest[producer_[value]], state.level - !state.taken);
      });
    }
  }

  void keep_worthy(std::vector<Piece>& levels) {
    // A whole model is always taken. A whole body is too, unless it does nothing.
    const int enough = !result_.refusals.empty() ? kWorthAPartition : policy_.is_body ? 1 : 0;
    for (Piece& piece : levels) {
      if (piece.nodes.empty()) continue;
      int64_t work = 0;
      for (const int n : piece.nodes) work += work_of(graph_, graph_.nodes[n]);
      if (work < enough) {
        for (const int n : piece.nodes) {
          refuse(n, Cause::trivial, "its partition would do too little work to pay for the boundary");
        }
        continue;
      }
      if (result_.pieces.empty()) piece.boundary.reset();
      result_.pieces.push_back(std::move(piece));
    }
  }

  const Graph& graph_;
  const Policy& policy_;
  std::vector<NodeState> states_;
  std::vector<int> producer_;  // by value; -1 for inputs, constants and what comes from an outer graph
  Placement result_;
};

}  // namespace

Placement place(const Graph& graph, const std::vector<bool>& assigned, const Policy& policy) {
  return Placer(graph, policy).place(assigned);
}

}  // namespace coreml_ep::placement
