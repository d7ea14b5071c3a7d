// Exporters write "same" padding as a Pad before the convolution, which can add the zeros without a copy.
#include "mil/ops/convolution.h"
#include "mil/ops/tensor.h"
#include "mil/rules/registry.h"

namespace coreml_ep::mil {
namespace {

Value pad_in_convolution(const Op& op) {
  const Op* padding = op[0].from(pad);
  if (!padding || padding->text("mode") != "constant" || padding->param("constant_val").real != 0) return {};
  const Ints amounts = padding->ints("pad"), dilations = op.ints("dilations");
  if (amounts.first(4) != Ints(4, 0) || (*padding)[0].count() == 0) return {};
  Ints total = op.ints("pad");
  for (size_t i = 0; i < total.size(); ++i) {
    total[i] += amounts[4 + i];
    if (total[i] > (op[1].shape()[2 + i / 2] - 1) * dilations[i / 2]) return {};  // a window of zeros alone
  }
  return conv((*padding)[0], op[1], op[2], op.ints("strides"), total, dilations, op.integer("groups"));
}

const Rules kRules{{"padding", &conv, pad_in_convolution}};

}  // namespace
}  // namespace coreml_ep::mil
