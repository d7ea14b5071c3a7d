// Finds which values of the exact program and of its class's largest program stand for each other.
// The same builders wrote both, so they have the same ops, but for those that do nothing at one of the sizes.
// No result depends on the pairs being the intended ones: a rule computes the exact value from any operands.
#pragma once

#include <deque>
#include <map>

#include "mil/builder.h"
#include "padding/chains.h"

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

// One step of the walk. Any kind but `op` may be missing from either program.
struct Match {
  enum class Kind : uint8_t {
    op,
    reshape,
    selection,      // a chain of ops that select
    rearrangement,  // a chain of ops that move elements, which the other program does in another way
    resampling,     // likewise, of interpolations
  };
  using Place = std::pair<int, Kind>;

  Kind kind = Kind::op;
  Pair<mil::Value> result;                 // of an op, its first output
  std::vector<Pair<mil::Value>> operands;  // null where absent
  Pair<Chain> chains = {};
  int node = -1;

  Place place() const { return {result.largest.id(), kind}; }  // the same at every size of a class
};

// A pad to a multiple is missing at some sizes of a class. These are the steps that those take all the same,
// so that the class has one program: by the place of the step that reads the result, and its operand.
using Bridges = std::map<std::pair<Match::Place, int>, Match::Kind>;

struct Matching {
  std::vector<Match> steps;               // each after its operands
  std::vector<Pair<mil::Value>> outputs;  // the computed ones
  std::deque<mil::Var> aliases;           // the exact results of steps that have no op in either program
};

// Adds to `bridges`. Throws Refusal.
Matching match(const mil::Program& exact, const mil::Program& largest, Bridges& bridges);

// Whether the host can give this output without any program: it is a constant or an input.
inline bool is_given(mil::Value output) { return !output.producer(); }

}  // namespace coreml_ep::padding
