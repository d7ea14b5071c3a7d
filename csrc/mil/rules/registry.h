// Rules that recognise what an exporter took apart, such as layer normalisation or attention.
// A rule looks back from an op as it is added, so simplifying costs no pass over the program.
#pragma once

#include "mil/builder.h"

namespace coreml_ep::mil {

struct Rule {
  std::string_view name;  // for ORT_COREML_DISABLE_PASSES
  const OpDef* root;
  Value (*apply)(const Op& op);  // a value equal to the op's, up to rounding, or null
};

// Each file of rules lists them in one of these at namespace scope.
struct Rules {
  Rules(std::initializer_list<Rule> rules);
};

std::vector<Rule> enabled_rules();

}  // namespace coreml_ep::mil
