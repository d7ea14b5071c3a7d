#include "mil/ops/recurrent.h"

#include "mil/error.h"

namespace coreml_ep::mil {
namespace {

const OpFamily kFamily{&lstm};

}  // namespace

void detail::lstm_type(const Op& op, OutputTypes& out) {
  if (op.text("direction") != "forward" || !op.flag("output_sequence") ||
      op.text("recurrent_activation") != "sigmoid" || op.text("cell_activation") != "tanh" ||
      op.text("activation") != "tanh") {
    fail("only a forward lstm with the usual activations and a sequence as its output is supported");
  }
  const Value x = op[0];
  const int64_t hidden = op[4].dim(-1);
  const Shape state{x.dim(1), hidden};
  if (x.rank() != 3 || x.count() == 0 || hidden == 0 || op[1].shape() != state || op[2].shape() != state ||
      op[3].shape() != Shape{4 * hidden, x.dim(2)} || op[4].shape() != Shape{4 * hidden, hidden} ||
      (op[5] && op[5].shape() != Shape{4 * hidden})) {
    fail("the input ", x.type(), ", state ", op[1].type(), " and weights ", op[3].type(), " and ",
         op[4].type(), " do not make an lstm");
  }
  out.add(x.dtype(), {x.dim(0), x.dim(1), hidden});
  out.add(x.dtype(), state);
  out.add(x.dtype(), state);
}

}  // namespace coreml_ep::mil
