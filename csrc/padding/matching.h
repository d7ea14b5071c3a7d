// Finds which values of the exact program and of its class's largest program stand for each other.
// The same builders wrote both, so they have the same ops, but for those that do nothing at one of the sizes.
#pragma once

#include "mil/builder.h"

namespace coreml_ep::padding {

// Why a size cannot be padded. The message names the ONNX node.
struct Refusal : mil::Error {
  using mil::Error::Error;
};

template <class T>
struct Pair {
  T exact, largest;
  friend bool operator==(const Pair&, const Pair&) = default;
};

// Ops that only pick elements along each axis on its own: slices, pads, tiles, reversals, nearest resizing.
// At most one of them pads with a constant.
struct Selection {
  mil::Value source;
  std::vector<const mil::Op*> ops;  // the first applied first; none if the value is the source itself
  std::optional<double> fill;
};

// One step of the walk. A reshape or a selection may be missing from either program.
struct Match {
  enum class Kind : uint8_t { op, reshape, selection };

  Kind kind = Kind::op;
  Pair<mil::Value> result;                 // of an op, its first output
  std::vector<Pair<mil::Value>> operands;  // null where absent
  Pair<Selection> selection = {};
  int node = -1;
};

// Every step that the computed outputs need, each after its operands. Throws Refusal.
std::vector<Match> match(const mil::Program& exact, const mil::Program& largest);

// Whether the host can give this output without any program: it is a constant or an input.
inline bool is_given(mil::Value output) { return !output.producer(); }

}  // namespace coreml_ep::padding
