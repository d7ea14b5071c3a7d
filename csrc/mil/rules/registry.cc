#include "mil/rules/registry.h"

#include <cstdlib>

namespace coreml_ep::mil {
namespace {

std::vector<Rule>& registry() {
  static std::vector<Rule> rules;
  return rules;
}

const char* disabled_passes() { return std::getenv("ORT_COREML_DISABLE_PASSES"); }

}  // namespace

Rules::Rules(std::initializer_list<Rule> rules) { registry().insert(registry().end(), rules); }

std::vector<Rule> enabled_rules() {
  std::vector<Rule> rules = registry();
  if (disabled_passes()) std::erase_if(rules, [](const Rule& rule) { return is_disabled(rule.name); });
  return rules;
}

bool is_disabled(std::string_view pass) {
  const char* setting = disabled_passes();
  for (std::string_view rest = setting ? setting : ""; !rest.empty();) {
    const std::string_view name = rest.substr(0, rest.find_first_of(", "));
    if (name == pass || name == "all") return true;
    rest.remove_prefix(std::min(rest.size(), name.size() + 1));
  }
  return false;
}

}  // namespace coreml_ep::mil
