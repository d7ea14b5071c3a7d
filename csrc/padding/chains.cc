#include "padding/chains.h"

#include <algorithm>

#include "mil/ops/convolution.h"
#include "mil/ops/interpolation.h"
#include "mil/ops/tensor.h"

namespace coreml_ep::padding {
namespace {

// A pad that is written as a concat.
bool appends_zeros(const mil::Op& op) {
  if (!op.is(mil::concat) || op.inputs.size() != 2 || !op[1].constant()) return false;
  const mil::Bytes bytes = op[1].constant()->bytes();
  return std::all_of(bytes.get(), bytes.get() + op[1].type().bytes(),
                     [](std::byte b) { return b == std::byte{0}; });
}

std::optional<double> fill_of(const mil::Op& op) {
  if (op.is(mil::concat)) return 0;
  if (op.is(mil::pad) && op.text("mode") == "constant") return op.param("constant_val").real;
  return std::nullopt;
}

}  // namespace

bool selects(const mil::Op& op) {
  if (op.is(mil::gather)) return op[1].constant() && op[1].rank() == 1;
  return op.is(mil::slice_by_index) || op.is(mil::pad) || op.is(mil::tile) || op.is(mil::reverse) ||
         op.is(mil::upsample_nearest_neighbor) || appends_zeros(op);
}

bool moves(const mil::Op& op) { return selects(op) || op.is(mil::reshape) || op.is(mil::transpose); }

bool resamples(const mil::Op& op) { return op.is(mil::interpolate) && op[1].constant() && op[2].constant(); }

Chain chain_behind(mil::Value value, bool (*belongs)(const mil::Op&)) {
  Chain found{value};
  for (const mil::Op* op = value.producer(); op && belongs(*op); op = found.source.producer()) {
    if (const auto fill = fill_of(*op)) {
      if (found.fill) break;
      found.fill = fill;
    }
    found.ops.push_back(op);
    found.source = (*op)[0];
  }
  std::ranges::reverse(found.ops);
  return found;
}

}  // namespace coreml_ep::padding
