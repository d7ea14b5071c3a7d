#include "plugin/graph_reader.h"

#include "onnx/ops/nchwc.h"
#include "plugin/host_release.h"
#include "plugin/sparse_input.h"

namespace coreml_ep::plugin {
namespace {

using onnx::GraphValue;
using ValueInfos = std::vector<const OrtValueInfo*>;

template <class Item, class Count, class Fill, class Owner>
std::vector<const Item*> list(Count count, Fill fill, const Owner* owner) {
  std::vector<const Item*> items(get<size_t>(count, owner));
  if (!items.empty()) check(fill(owner, items.data(), items.size()));
  return items;
}

ValueInfos inputs_of(const OrtNode* node) {
  return list<OrtValueInfo>(api().Node_GetNumInputs, api().Node_GetInputs, node);
}

ValueInfos outputs_of(const OrtNode* node) {
  return list<OrtValueInfo>(api().Node_GetNumOutputs, api().Node_GetOutputs, node);
}

ValueInfos inputs_of(const OrtGraph* graph) {
  return list<OrtValueInfo>(api().Graph_GetNumInputs, api().Graph_GetInputs, graph);
}

ValueInfos outputs_of(const OrtGraph* graph) {
  return list<OrtValueInfo>(api().Graph_GetNumOutputs, api().Graph_GetOutputs, graph);
}

ValueInfos implicit_inputs_of(const OrtNode* node) {
  return list<OrtValueInfo>(api().Node_GetNumImplicitInputs, api().Node_GetImplicitInputs, node);
}

template <class Function, class Owner>
std::string text_of(Function function, const Owner* owner) {
  const char* text = get<const char*>(function, owner);
  return text ? text : "";
}

// A node without a name goes by its first output's.
std::string name_of(const OrtNode* node) {
  std::string name = text_of(api().Node_GetName, node);
  if (!name.empty()) return name;
  for (const OrtValueInfo* output : outputs_of(node)) {
    if (output) return text_of(api().GetValueInfoName, output);
  }
  return text_of(api().Node_GetOperatorType, node);
}

std::pair<int, mil::Shape> type_and_shape_of(const OrtValue* value) {
  ONNXTensorElementDataType type{};
  const int64_t* sizes = nullptr;
  size_t rank = 0;
  check(api().GetTensorElementTypeAndShapeDataReference(value, &type, &sizes, &rank));
  return {type, std::span(sizes, rank)};
}

// Null if we lack its type.
mil::ConstantRef copy_of(const OrtValue* value) {
  if (!onnx::dtype_of_onnx(type_and_shape_of(value).first)) return nullptr;
  const runtime::Tensor tensor = view_of(value);
  return mil::Constant::copy_of(tensor.data, tensor.type.bytes());
}

template <class T>
std::vector<T> read_elements(const OrtOpAttr* attribute, OrtOpAttrType type) {
  size_t bytes = 0;
  succeeded(api().ReadOpAttr(attribute, type, nullptr, 0, &bytes));  // fails, but gives the size
  std::vector<T> elements(bytes / sizeof(T));
  if (bytes > 0) check(api().ReadOpAttr(attribute, type, elements.data(), bytes, &bytes));
  return elements;
}

template <class T>
T read_number(const OrtOpAttr* attribute, OrtOpAttrType type) {
  T number{};
  get<size_t>(api().ReadOpAttr, attribute, type, &number, sizeof(number));
  return number;
}

std::vector<std::string> split_at_nulls(const std::vector<char>& text) {
  std::vector<std::string> parts;
  for (auto start = text.begin(); start < text.end();) {
    const auto end = std::find(start, text.end(), '\0');
    parts.emplace_back(start, end);
    start = end + (end != text.end());
  }
  return parts;
}

onnx::Attribute read_tensor(const OrtOpAttr* attribute) {
  OrtValue* value = nullptr;
  if (!succeeded(api().OpAttr_GetTensorAttributeAsOrtValue(attribute, &value))) return {};
  const std::shared_ptr<OrtValue> owner(value, api().ReleaseValue);
  const auto [type, shape] = type_and_shape_of(value);
  return onnx::TensorAttribute{type, shape, copy_of(value)};
}

onnx::Attribute read_attribute(const OrtOpAttr* attribute) {
  OrtOpAttrType type{};
  if (!succeeded(api().OpAttr_GetType(attribute, &type))) return {};
  switch (type) {
    case ORT_OP_ATTR_INT:
      return read_number<int64_t>(attribute, type);
    case ORT_OP_ATTR_FLOAT:
      return read_number<float>(attribute, type);
    case ORT_OP_ATTR_INTS:
      return mil::Ints(read_elements<int64_t>(attribute, type));
    case ORT_OP_ATTR_FLOATS:
      return read_elements<float>(attribute, type);
    case ORT_OP_ATTR_STRING: {
      const auto text = read_elements<char>(attribute, type);
      return std::string(text.begin(), text.end());
    }
    case ORT_OP_ATTR_STRINGS:
      return split_at_nulls(read_elements<char>(attribute, type));
    case ORT_OP_ATTR_TENSOR:
      return read_tensor(attribute);
    default:
      return {};
  }
}

ONNXType kind_of(const OrtTypeInfo* type) { return get<ONNXType>(api().GetOnnxTypeFromTypeInfo, type); }

void read_sequence_type(const OrtTypeInfo* type, GraphValue& value) {
  const auto* sequence = get<const OrtSequenceTypeInfo*>(api().CastTypeInfoToSequenceTypeInfo, type);
  const std::shared_ptr<OrtTypeInfo> element(get<OrtTypeInfo*>(api().GetSequenceElementType, sequence),
                                             api().ReleaseTypeInfo);
  if (kind_of(element.get()) != ONNX_TYPE_TENSOR) return;
  const auto* tensor = get<const OrtTensorTypeAndShapeInfo*>(api().CastTypeInfoToTensorInfo, element.get());
  value.onnx_type = get<ONNXTensorElementDataType>(api().GetTensorElementType, tensor);
  value.is_sequence = true;
}

// Null if the model declares none.
const OrtTypeInfo* declared_type(const OrtValueInfo* info) {
  const OrtTypeInfo* type = nullptr;
  return succeeded(api().GetValueInfoTypeInfo(info, &type)) ? type : nullptr;
}

void read_type(const OrtTypeInfo* type, GraphValue& value) {
  if (!type) return;
  if (kind_of(type) == ONNX_TYPE_SEQUENCE) return read_sequence_type(type, value);
  if (kind_of(type) != ONNX_TYPE_TENSOR) return;
  const auto* tensor = get<const OrtTensorTypeAndShapeInfo*>(api().CastTypeInfoToTensorInfo, type);
  value.onnx_type = get<ONNXTensorElementDataType>(api().GetTensorElementType, tensor);
  if (!api().TensorTypeAndShape_HasShape(tensor)) return;
  mil::Shape shape(get<size_t>(api().GetDimensionsCount, tensor));
  check(api().GetDimensions(tensor, shape.data(), shape.size()));
  for (int64_t& size : shape) size = std::max<int64_t>(size, -1);
  value.shape = shape;
  if (!shape.contains(-1)) return;
  std::vector<const char*> names(shape.size());
  check(api().GetSymbolicDimensions(tensor, names.data(), names.size()));
  for (const char* name : names) value.size_names.emplace_back(name ? name : "");
}

bool is_declared_large(const GraphValue& value) {
  const auto dtype = onnx::dtype_of_onnx(value.onnx_type);
  if (!dtype || !value.shape || value.shape->contains(-1)) return false;
  double bits = mil::bits_of(*dtype);
  for (const int64_t size : *value.shape) bits *= static_cast<double>(size);
  return bits > 8 * mil::Constant::kSmall;
}

class GraphReader {
 public:
  // Without `weights`, only small constants get their data.
  GraphReader(std::span<const OrtNode* const> nodes, Weights* weights, ReplacedWeights& replaced,
              bool splits_sparse = true)
      : weights_(weights), replaced_(replaced), splits_sparse_(splits_sparse) {
    for (const OrtNode* node : nodes) graph.nodes.push_back(read_node(node));
  }

  // -1 for an absent value. A name that no body defines belongs to the outermost graph.
  int index_of(const OrtValueInfo* info) {
    if (!info) return -1;
    const std::string_view name = get<const char*>(api().GetValueInfoName, info);
    for (size_t depth = scopes_.size() - 1; depth > 0; --depth) {
      if (const auto found = scopes_[depth].find(name); found != scopes_[depth].end()) return found->second;
    }
    return define(info, scopes_.front());
  }

  // A sparse value has one for each of its parts.
  std::vector<int> indices_of(const ValueInfos& infos) {
    std::vector<int> indices;
    for (const OrtValueInfo* info : infos) {
      const int first = index_of(info);
      const int count = first >= 0 && graph.values[first].sparse_part ? onnx::kSparseParts : 1;
      for (int i = 0; i < count; ++i) indices.push_back(first + i);
    }
    return indices;
  }

  onnx::Graph graph;

 private:
  using Scope = std::unordered_map<std::string_view, int>;

  int define(const OrtValueInfo* info, Scope& scope) {
    const std::string_view name = info ? get<const char*>(api().GetValueInfoName, info) : "";
    if (name.empty()) return -1;
    const auto [entry, is_new] = scope.emplace(name, static_cast<int>(graph.values.size()));
    if (!is_new) return entry->second;
    const OrtTypeInfo* type = declared_type(info);
    if (splits_sparse_ && type && kind_of(type) == ONNX_TYPE_SPARSETENSOR) {
      std::ranges::move(sparse_parts(name, type), std::back_inserter(graph.values));
    } else {
      graph.values.push_back(read_value(info, name, type));
    }
    return entry->second;
  }

  GraphValue read_value(const OrtValueInfo* info, std::string_view name, const OrtTypeInfo* type) {
    GraphValue value{.name = std::string(name)};
    read_type(type, value);
    value.is_constant =
        get<bool>(api().ValueInfo_IsConstantInitializer, info) && !replaced_.contains(value.name);
    if (!value.is_constant || (!weights_ && is_declared_large(value))) return value;

    const auto* tensor = get<const OrtValue*>(api().ValueInfo_GetInitializerValue, info);
    if (!tensor) mil::fail("ONNX Runtime has no data for the initializer ", name, ".");
    std::tie(value.onnx_type, value.shape) = type_and_shape_of(tensor);
    if (weights_) {
      value.data = weights_->read(info);
    } else if (!is_declared_large(value)) {
      value.data = copy_of(tensor);
    }
    return value;
  }

  onnx::Body read_body(const OrtGraph* source, const char* attribute) {
    const std::vector<const OrtNode*> nodes = nodes_of(source);
    Scope own;
    for (const auto* input : inputs_of(source)) define(input, own);
    for (const auto* weight :
         list<OrtValueInfo>(api().Graph_GetNumInitializers, api().Graph_GetInitializers, source))
      define(weight, own);
    for (const OrtNode* node : nodes) {
      for (const auto* output : outputs_of(node)) define(output, own);
    }
    scopes_.push_back(std::move(own));
    onnx::Body body{.attribute = attribute, .inputs = indices_of(inputs_of(source))};
    for (const OrtNode* node : nodes) {
      body.nodes.push_back(read_node(node));
      body.is_assigned |= !text_of(api().Node_GetEpName, node).empty();
    }
    body.outputs = indices_of(outputs_of(source));
    scopes_.pop_back();
    return body;
  }

  std::vector<onnx::Body> read_bodies(const OrtNode* node) {
    const size_t count = host_fuses_control_flow() ? get<size_t>(api().Node_GetNumSubgraphs, node) : 0;
    std::vector<const OrtGraph*> graphs(count);
    std::vector<const char*> attributes(count);
    if (count > 0) check(api().Node_GetSubgraphs(node, graphs.data(), count, attributes.data()));
    std::vector<onnx::Body> bodies;
    for (size_t i = 0; i < count; ++i) bodies.push_back(read_body(graphs[i], attributes[i]));
    return bodies;
  }

  onnx::GraphNode read_node(const OrtNode* source) {
    onnx::GraphNode node{
        .name = name_of(source),
        .domain = text_of(api().Node_GetDomain, source),
        .op_type = text_of(api().Node_GetOperatorType, source),
        .opset = get<int>(api().Node_GetSinceVersion, source),
        .inputs = indices_of(inputs_of(source)),
        .outputs = indices_of(outputs_of(source)),
        .bodies = read_bodies(source),
    };
    // After the bodies, because a node that is read without its graph does not show which are constants.
    node.implicit_inputs = indices_of(implicit_inputs_of(source));
    if (node.domain == "ai.onnx") node.domain.clear();
    if (node.op_type == "EPContext") return node;  // an attribute may hold a whole model
    for (const auto* attribute :
         list<OrtOpAttr>(api().Node_GetNumAttributes, api().Node_GetAttributes, source)) {
      node.attributes.emplace_back(text_of(api().OpAttr_GetName, attribute), read_attribute(attribute));
    }
    onnx::record_block_size(node);
    return node;
  }

  Weights* weights_;
  ReplacedWeights& replaced_;
  bool splits_sparse_;
  std::vector<Scope> scopes_{1};  // the outermost graph's first
};

}  // namespace

std::vector<const OrtNode*> nodes_of(const OrtGraph* graph) {
  return list<OrtNode>(api().Graph_GetNumNodes, api().Graph_GetNodes, graph);
}

bool awaits_inlining(const OrtGraph* graph) {
  const auto* parent = get<const OrtNode*>(api().Graph_GetParentNode, graph);
  return parent && text_of(api().Node_GetOperatorType, parent) == "SequenceMap";
}

bool reads_replaced_weight(const OrtNode* node, ReplacedWeights& replaced) {
  ValueInfos reads = inputs_of(node);
  std::ranges::copy(implicit_inputs_of(node), std::back_inserter(reads));
  return std::ranges::any_of(reads, [&](const OrtValueInfo* input) {
    return input && get<bool>(api().ValueInfo_IsConstantInitializer, input) &&
           replaced.contains(text_of(api().GetValueInfoName, input));
  });
}

runtime::Offer read_offer(const OrtGraph* graph, ReplacedWeights& replaced, bool splits_sparse) {
  GraphReader reader(nodes_of(graph), nullptr, replaced, splits_sparse);
  reader.graph.inputs = reader.indices_of(inputs_of(graph));
  reader.graph.outputs = reader.indices_of(outputs_of(graph));
  runtime::Offer offer{.graph = std::move(reader.graph)};
  for (const OrtNode* node : nodes_of(graph)) offer.providers.push_back(text_of(api().Node_GetEpName, node));
  if (const auto* parent = get<const OrtNode*>(api().Graph_GetParentNode, graph)) {
    offer.body_of = name_of(parent);
    offer.holder = GraphReader({&parent, 1}, nullptr, replaced).graph;
  }
  return offer;
}

FusedGraph read_fused(const OrtGraph* graph, const OrtNode* fused_node, Weights& weights,
                      ReplacedWeights& replaced) {
  GraphReader reader(nodes_of(graph), &weights, replaced);
  FusedGraph fused;
  const ValueInfos inputs = inputs_of(fused_node);
  for (size_t slot = 0; slot < inputs.size(); ++slot) {
    for (const int input : reader.indices_of({inputs[slot]})) {
      if (input < 0 || reader.graph.values[input].is_constant) continue;
      reader.graph.inputs.push_back(input);
      fused.input_slots.push_back(slot);
    }
  }
  reader.graph.outputs = reader.indices_of(outputs_of(fused_node));
  for (size_t slot = 0; slot < reader.graph.outputs.size(); ++slot) fused.output_slots.push_back(slot);
  fused.graph = std::move(reader.graph);
  return fused;
}

runtime::Tensor view_of(const OrtValue* value) {
  const auto [type, shape] = type_and_shape_of(value);
  return {{onnx::dtype_of_onnx(type).value_or(runtime::kOpaque), shape},
          get<const void*>(api().GetTensorData, value)};
}

}  // namespace coreml_ep::plugin
