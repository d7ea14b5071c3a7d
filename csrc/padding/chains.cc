#include "padding/chains.h"

#include <algorithm>

#include "mil/ops/convolution.h"
#include "mil/ops/interpolation.h"
#include "mil/ops/tensor.h"

namespace coreml_ep::padding {

bool selects(const mil::Op& op) {
  if (op.is(mil::gather)) return op[1].constant() && op[1].rank() == 1;
  return op.is(mil::slice_by_index) || op.is(mil::pad) || op.is(mil::tile) || op.is(mil::reverse) ||
         op.is(mil::upsample_nearest_neighbor);
}

bool moves(const mil::Op& op) { return selects(op) || op.is(mil::reshape) || op.is(mil::transpose); }

bool resamples(const mil::Op& op) { return op.is(mil::interpolate) && op[1].constant() && op[2].constant(); }

Chain chain_behind(mil::Value value, bool (*belongs)(const mil::Op&)) {
  Chain found{value};
  for (const mil::Op* op = value.producer(); op && belongs(*op); op = found.source.producer()) {
    if (op->is(mil::pad) && op->text("mode") == "constant") {
      if (found.fill) break;
      found.fill = op->param("constant_val").real;
    }
    found.ops.push_back(op);
    found.source = (*op)[0];
  }
  std::ranges::reverse(found.ops);
  return found;
}

}  // namespace coreml_ep::padding
