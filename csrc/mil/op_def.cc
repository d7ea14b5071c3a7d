#include "mil/op_def.h"

#include "mil/builder.h"

namespace coreml_ep::mil {
namespace {

std::vector<const OpDef*>& registry() {
  static std::vector<const OpDef*> defs;
  return defs;
}

}  // namespace

OpFamily::OpFamily(std::initializer_list<const OpDef*> defs) { registry().insert(registry().end(), defs); }

std::span<const OpDef* const> all_ops() { return registry(); }

const OpDef* find_op(std::string_view name) {
  const auto found = std::ranges::find(registry(), name, &OpDef::name);
  return found == registry().end() ? nullptr : *found;
}

Values emit(const Arguments& arguments) {
  for (const Value input : arguments.inputs) {
    if (input) return input.builder().add(arguments);
  }
  fail(arguments.def->name, " has no operands");
}

}  // namespace coreml_ep::mil
