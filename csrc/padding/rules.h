// How each op is padded. A rule gives the op's results in the class program, or refuses.
// An op without a rule may not meet any padding.
#pragma once

#include "padding/site.h"

namespace coreml_ep::padding {

struct Rule {
  const mil::OpDef* op;
  Results (*apply)(Site& site);
  std::string_view varying = {};  // the names of the parameters that may depend on the size
};

// Each file of rules lists them in one of these at namespace scope.
struct Rules {
  Rules(std::initializer_list<Rule> rules);
};

// These stand for whole families, and so are not listed.
Results pad_elementwise(Site& site);
Results pad_reshape(Site& site);
Results pad_selection(Site& site);
Results pad_rearrangement(Site& site);
Results pad_resampling(Site& site);

Results apply_rule(Site& site);

// `number`, an integer. Where `holds` is false an index is out of range, so the CPU back end serves the run.
Value provided(Value holds, Value number);

}  // namespace coreml_ep::padding
