#include "runtime/cache_bound.h"

#include <cstring>
#include <map>

#include "onnx/ops/group_query_attention.h"
#include "onnx/ops/sparse_attention.h"

namespace coreml_ep::runtime {
namespace {

using enum onnx::GroupQuery::Input;
using onnx::GraphNode;

bool is_sparse(const GraphNode& node) { return node.op_type == "SparseAttention"; }

bool is_attention(const GraphNode& node) {
  return node.domain == "com.microsoft" && (node.op_type == "GroupQueryAttention" || is_sparse(node));
}

// Both operators have their pasts at the same places, but not this input.
size_t total_input(const GraphNode& attention) {
  return is_sparse(attention) ? size_t{onnx::BlockSparse::kTotalLength} : size_t{kTotalLength};
}

int input_of(const GraphNode& node, size_t i) { return i < node.inputs.size() ? node.inputs[i] : -1; }

template <class T>
std::optional<T> attribute_of(const GraphNode& node, std::string_view name) {
  for (const auto& [key, attribute] : node.attributes) {
    if (const T* value = std::get_if<T>(&attribute); value && key == name) return *value;
  }
  return std::nullopt;
}

bool is_index_type(std::optional<mil::DType> dtype) {
  return dtype == mil::DType::int32 || dtype == mil::DType::int64;
}

int64_t read_integer(const void* data, mil::DType dtype) {
  if (dtype == mil::DType::int32) return *static_cast<const int32_t*>(data);
  return *static_cast<const int64_t*>(data);
}

}  // namespace

// Follows every use of the input that holds the total. Whatever it does not know ends the proof.
class CacheBound::Proof {
 public:
  Proof(const onnx::Graph& graph, size_t source, bool is_mask) : graph_(graph) {
    bound_.source_ = source;
    bound_.is_mask_ = is_mask;
    carried_[graph.inputs[source]] = is_mask ? Carries::mask : Carries::total;
  }

  std::optional<CacheBound> run() && {
    const auto changes = [&](int value) { return carried_.contains(value); };
    for (const GraphNode& node : graph_.nodes) {
      if (std::ranges::any_of(node.implicit_inputs, changes)) return std::nullopt;
      for (size_t i = 0; i < node.inputs.size(); ++i) {
        if (changes(node.inputs[i]) && !follow(node, i, carried_[node.inputs[i]])) return std::nullopt;
      }
    }
    if (std::ranges::any_of(graph_.outputs, changes)) return std::nullopt;
    return std::move(bound_);
  }

 private:
  enum class Carries : uint8_t { mask, mask_shape, total };

  bool follow(const GraphNode& node, size_t input, Carries carried) {
    if (is_attention(node)) return carried == Carries::total && input == total_input(node) && admit(node);
    if (input != 0 || !node.domain.empty() || node.outputs.empty()) return false;
    const std::string& op = node.op_type;
    const auto gives = [&](Carries result) { return carried_.emplace(node.outputs[0], result).second; };
    if (op == "Identity" || (op == "Cast" && is_index_type(dtype_of(node.outputs[0])))) return gives(carried);
    const std::optional<int64_t> operand = constant_integer(input_of(node, 1));
    const auto is_last = [](std::optional<int64_t> axis) { return axis == 1 || axis == -1; };
    if (carried == Carries::mask) {
      if (op == "ReduceSum") return is_last(operand);
      if (op != "Shape") return false;
      const int64_t start = attribute_of<int64_t>(node, "start").value_or(0);
      const int64_t end = attribute_of<int64_t>(node, "end").value_or(2);
      if (end < 2) return true;
      return gives(start == 0 ? Carries::mask_shape : Carries::total) && (start == 0 || is_last(start));
    }
    if (carried == Carries::mask_shape)
      return op == "Gather" && (operand == 0 || (is_last(operand) && gives(Carries::total)));
    if (op == "Squeeze" || op == "Unsqueeze" || op == "Reshape") return gives(Carries::total);
    if (!operand || (op != "Greater" && op != "GreaterOrEqual") || *operand < 1) return false;
    bound_.thresholds_.push_back(*operand - (op == "GreaterOrEqual"));
    return true;
  }

  bool admit(const GraphNode& node) {
    const auto note = [&](size_t input, std::vector<size_t>& list) {
      const auto found = std::ranges::find(graph_.inputs, input_of(node, input));
      if (found != graph_.inputs.end()) list.push_back(found - graph_.inputs.begin());
      return found != graph_.inputs.end();
    };
    if (!is_sparse(node)) {
      // A bias and the scores have a column for each of the total's keys.
      if (input_of(node, kBias) >= 0 || attribute_of<int64_t>(node, "qk_output").value_or(0) != 0)
        return false;
      if (input_of(node, kPositions) >= 0 && !note(kPositions, bound_.positions_)) return false;
      if (attribute_of<int64_t>(node, "sliding_window_cache").value_or(0) != 0) return true;
    }
    // A layer that reads an earlier layer's cache finds the room that that one had.
    const auto has_room = [&](size_t past) {
      return std::ranges::count(presents_, input_of(node, past)) > 0 || note(past, bound_.caches_);
    };
    if (input_of(node, kPastKey) < 0 || !has_room(kPastKey) || !has_room(kPastValue)) return false;
    presents_.insert(presents_.end(), node.outputs.begin() + 1, node.outputs.end());
    return true;
  }

  std::optional<mil::DType> dtype_of(int value) const {
    return value < 0 ? std::nullopt : onnx::dtype_of_onnx(graph_.values[value].onnx_type);
  }

  std::optional<int64_t> constant_integer(int index) const {
    const auto dtype = dtype_of(index);
    if (!dtype || !is_index_type(dtype)) return std::nullopt;
    const mil::ConstantRef& data = graph_.values[index].data;
    if (!data || data->size() != mil::size_of(*dtype)) return std::nullopt;
    return read_integer(data->small_data(), *dtype);
  }

  const onnx::Graph& graph_;
  CacheBound bound_;
  std::map<int, Carries> carried_;  // by value
  std::vector<int> presents_;
};

std::optional<CacheBound> CacheBound::find(const onnx::Graph& graph) {
  const auto attention = std::ranges::find_if(graph.nodes, is_attention);
  if (attention == graph.nodes.end()) return std::nullopt;
  int value = input_of(*attention, total_input(*attention));
  bool is_mask = false;
  for (auto node = std::make_reverse_iterator(attention); node != graph.nodes.rend(); ++node) {
    if (node->inputs.empty() || std::ranges::count(node->outputs, value) == 0) continue;
    is_mask |= node->op_type == "Shape";
    value = node->inputs[0];
  }
  const auto source = std::ranges::find(graph.inputs, value);
  if (source == graph.inputs.end() || !is_index_type(onnx::dtype_of_onnx(graph.values[value].onnx_type)))
    return std::nullopt;
  return Proof(graph, source - graph.inputs.begin(), is_mask).run();
}

int64_t CacheBound::bound_for(int64_t total, std::span<const Tensor> inputs) const {
  const auto size = [&](size_t input, size_t axis) {
    const mil::Shape& shape = inputs[input].type.shape;
    return axis < shape.size() ? shape[axis] : 0;
  };
  if (total < 1 || total > INT32_MAX - kStep) return total;
  if (std::ranges::any_of(positions_, [&](size_t input) { return size(input, 1) >= total; })) return total;
  // A first prompt comes once, and its own program need not read the past.
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (i != source_ && inputs[i].type.shape.size() < 4 && size(i, 1) == total) return total;
  }
  int64_t bound = mil::round_up(total, kStep);
  for (const size_t cache : caches_) bound = std::min(bound, size(cache, 2));
  for (const int64_t threshold : thresholds_) bound = total <= threshold ? std::min(bound, threshold) : bound;
  return std::max(bound, total);
}

void CacheBound::round_up(std::span<Tensor> inputs, std::vector<std::byte>& memory) const {
  auto& [type, data] = inputs[source_];
  if (is_mask_ ? type.shape.size() != 2 || type.count() == 0 : type.count() != 1) return;
  const int64_t total = is_mask_ ? type.shape[1] : read_integer(data, type.dtype);
  const int64_t bound = bound_for(total, inputs);
  if (bound == total) return;
  const size_t width = mil::size_of(type.dtype);
  if (is_mask_) type.shape[1] = bound;
  memory.assign(type.bytes(), std::byte{0});
  if (is_mask_) {
    for (int64_t row = 0; row < type.shape[0]; ++row) {
      std::memcpy(&memory[row * bound * width], static_cast<const std::byte*>(data) + row * total * width,
                  total * width);
    }
  } else {
    std::memcpy(memory.data(), &bound, width);  // the low bytes come first
  }
  data = memory.data();
}

}  // namespace coreml_ep::runtime
