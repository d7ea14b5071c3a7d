#include "mil/fold.h"

namespace coreml_ep::mil {
namespace {

constexpr size_t kMaxOutputs = std::tuple_size_v<decltype(OutputTypes::types)>;

// A plan keeps its constants, so a larger tensor that is mostly repetition is computed on each run instead.
constexpr size_t kMaxFoldedBytes = size_t{64} << 20;
constexpr size_t kMaxWidening = 8;  // from 4 bits to fp32

bool is_too_large_to_keep(const Op& op) {
  size_t read = 0;
  for (const Value input : op.inputs) read += input ? input.type().bytes() : 0;
  return op.output().type().bytes() > std::max(kMaxFoldedBytes, kMaxWidening * read);
}

bool is_small(Value value) { return !value || value.type().bytes() <= Constant::kSmall; }

std::vector<Bytes> bytes_of(const std::vector<ConstantRef>& constants) {
  std::vector<Bytes> bytes;
  bytes.reserve(constants.size());
  for (const ConstantRef& constant : constants) bytes.push_back(constant ? constant->bytes() : nullptr);
  return bytes;
}

// For small operands and results, as in arithmetic on shapes.
Values fold_now(Builder& b, const Op& op) {
  const Evaluation evaluate = b.context().evaluator(op);
  if (!evaluate) return {};
  std::vector<Bytes> inputs;
  inputs.reserve(op.inputs.size());
  for (const Value input : op.inputs)
    inputs.emplace_back(Bytes(), input ? input.constant()->small_data() : nullptr);
  alignas(16) std::byte content[kMaxOutputs][Constant::kSmall];
  SmallVector<std::byte*, kMaxOutputs> outputs;
  for (size_t i = 0; i < op.outputs.size(); ++i) outputs.push_back(content[i]);
  evaluate(inputs, outputs);
  Values results;
  for (size_t i = 0; i < outputs.size(); ++i) results.push_back(b.constant(op.output(i).type(), outputs[i]));
  return results;
}

Key key_of(const Op& op, size_t output) {
  Key key("fold", op.def->name, output, op.inputs.size());
  for (const Param& param : op.params) {
    key.add(param.integer);
    key.add(param.real);
    key.add(param.text);
    key.add(param.ints);
  }
  for (const Value input : op.inputs) {
    key.add(input ? input.constant() : nullptr);
    if (input) key.add(input.type());
  }
  return key;
}

ConstantRef defer(Context& context, const Op& op, size_t wanted, Evaluation evaluate, std::string_view node) {
  std::vector<ConstantRef> sources;
  int depth = 0;
  for (const Value input : op.inputs) {
    sources.push_back(input ? input.constant() : nullptr);
    if (input) depth = std::max(depth, input.constant()->depth());
  }
  Ints sizes;
  for (const Value output : op.outputs) sizes.push_back(static_cast<int64_t>(output.type().bytes()));
  auto recipe = [=, node = std::string(node), sources = std::move(sources),
                 evaluate = std::move(evaluate)](std::byte* out) {
    std::vector<std::shared_ptr<std::byte>> unwanted;
    SmallVector<std::byte*, kMaxOutputs> outputs;
    for (size_t i = 0; i < sizes.size(); ++i) {
      outputs.push_back(i == wanted ? out : unwanted.emplace_back(allocate(sizes[i])).get());
    }
    const std::vector<Bytes> inputs = bytes_of(sources);
    try {
      evaluate(inputs, outputs);
    } catch (const Error& error) {
      fail(node, node.empty() ? "" : ": ", error.what());
    }
  };
  return context.constants.defer(key_of(op, wanted), sizes[wanted], std::move(recipe), depth + 1);
}

}  // namespace

Values fold(Builder& b, const Op& op, std::string_view node) {
  if (std::ranges::all_of(op.inputs, is_small) && std::ranges::all_of(op.outputs, is_small))
    return fold_now(b, op);
  if (is_too_large_to_keep(op)) return {};
  Values results;
  for (size_t i = 0; i < op.outputs.size(); ++i) {
    ConstantRef constant = b.context().constants.find(key_of(op, i));
    if (!constant) {
      Evaluation evaluate = b.context().evaluator(op);
      if (!evaluate) return {};
      constant = defer(b.context(), op, i, std::move(evaluate), node);
    }
    results.push_back(b.constant(op.output(i).type(), constant));
  }
  return results;
}

}  // namespace coreml_ep::mil
