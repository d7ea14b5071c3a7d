// The step that checks lengths and positions. There are few of them, so it runs on one thread.
#include "mil/ops/bounds.h"

#include "cpu/step.h"

namespace coreml_ep::cpu {
namespace {

Step check_bounds(const Op& op) {
  const int64_t count = op[0].count(), largest = op.integer("largest");
  return {[=, noun = std::string(op.text("noun"))](const Call& call) {
    for (int64_t i = 0; i < count; ++i) {
      const int64_t value = call.in<int64_t>(0)[i];
      if (value < 0 || value > largest) {
        fail("the ", noun, " ", value, " is out of range: it must be from 0 to ", largest);
      }
      call.out<int64_t>()[i] = value;
    }
  }};
}

const Steps kSteps{{&mil::check_bounds, check_bounds}};

}  // namespace
}  // namespace coreml_ep::cpu
