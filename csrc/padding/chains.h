// Runs of ops that are walked as one step, because which of them a program has depends on its size.
#pragma once

#include <optional>

#include "mil/program.h"

namespace coreml_ep::padding {

struct Chain {
  mil::Value source;
  std::vector<const mil::Op*> ops;  // the first applied first; none if the value is the source itself
  std::optional<double> fill;       // at most one of them pads with a constant
};

// Whether it only picks elements along each axis on its own: a slice, pad, tile, reversal or nearest resize.
bool selects(const mil::Op& op);
bool moves(const mil::Op& op);      // it selects, reshapes or transposes
bool resamples(const mil::Op& op);  // it interpolates by constant tables

// The longest run of such ops that ends in `value`.
Chain chain_behind(mil::Value value, bool (*belongs)(const mil::Op&));

}  // namespace coreml_ep::padding
