#include "cpu/lower.h"

#include <unordered_map>

#include "mil/ops/elementwise.h"

namespace coreml_ep::cpu {
namespace {

struct NamedPass {
  Stage stage;
  std::string_view name;
  Pass::Function function;
};

std::vector<NamedPass>& passes() {
  static std::vector<NamedPass> registered;
  return registered;
}

std::unordered_map<const mil::OpDef*, Prepare>& kernel_table() {
  static std::unordered_map<const mil::OpDef*, Prepare> registered;
  return registered;
}

template <class Test>
bool any_op(const mil::Program& program, const Test& test) {
  return std::ranges::any_of(program.ops, [&](const Op* op) { return test(*op); });
}

bool has_type(std::span<const Value> values, DType dtype) {
  return std::ranges::any_of(values, [=](Value v) { return v && v.dtype() == dtype; });
}

bool computes_in_fp16(const Op& op) {
  return op.def->domain != mil::Domain::any && has_type(op.inputs, DType::fp16);
}

bool must_expand(const Op& op) { return op.def->expand && !find_kernel(*op.def); }

bool is_compressed_weight(const Op& op) {
  return op.def->compressed && std::ranges::all_of(op.inputs, [](Value v) { return !v || v.constant(); });
}

mil::Program widen_fp16(const mil::Program& program, mil::Context& context, bool round) {
  const auto widen = [=](const Op& op, std::span<const Value> inputs) -> Values {
    // Data is moved in fp16 for as long as it is all fp16.
    if (op.def->domain == mil::Domain::any && !has_type(inputs, DType::fp32)) return {};
    Values results = mil::emit_in_fp32(op, inputs);
    for (size_t i = 0; round && i < results.size(); ++i)
      results[i] = mil::cast(results[i], op.output(i).dtype());
    return results;
  };
  const auto narrow = [](const mil::Port& port, Value value) { return mil::cast(value, port.value.dtype()); };
  return mil::rewrite(program, context, {.op = widen, .output = narrow});
}

void expand_composites(mil::Program& program, mil::Context& context) {
  const auto expand = [](const Op& op, std::span<const Value> inputs) {
    return must_expand(op) ? mil::expand_like(op, inputs) : Values();
  };
  while (any_op(program, must_expand)) program = mil::rewrite(program, context, {expand});
}

}  // namespace

Kernels::Kernels(std::initializer_list<std::pair<const mil::OpDef*, Prepare>> kernels) {
  kernel_table().insert(kernels.begin(), kernels.end());
}

Prepare find_kernel(const mil::OpDef& def) {
  const auto found = kernel_table().find(&def);
  return found == kernel_table().end() ? nullptr : found->second;
}

Pass::Pass(Stage stage, std::string_view name, Function function) {
  passes().push_back({stage, name, function});
  std::ranges::sort(passes(), {}, [](const NamedPass& pass) { return std::pair(pass.stage, pass.name); });
}

std::vector<std::string_view> pass_names() {
  std::vector<std::string_view> names;
  for (const NamedPass& pass : passes()) names.push_back(pass.name);
  return names;
}

void lower(mil::Program& program, mil::Context& context, const Settings& settings) {
  const auto run_passes = [&](bool quantized) {
    for (const NamedPass& pass : passes()) {
      if ((pass.stage == Stage::quantized) == quantized && !mil::is_disabled(pass.name))
        pass.function(program, context, settings);
    }
  };
  const auto widen = [&] {
    if (any_op(program, computes_in_fp16)) program = widen_fp16(program, context, settings.round_fp16);
  };
  widen();
  run_passes(true);
  expand_composites(program, context);
  widen();
  if (any_op(program, is_compressed_weight))
    program = mil::rewrite(program, context, {.options = {.expand_weights = true}});
  run_passes(false);
}

}  // namespace coreml_ep::cpu
