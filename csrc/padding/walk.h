// The state of one walk over an exact program and its class's largest, which writes the class program.
// Whatever depends on the exact size enters that program as a hidden input: masks, indices and tables.
#pragma once

#include <array>
#include <map>

#include "padding/layout.h"
#include "padding/matching.h"

namespace coreml_ep::padding {

// What is done to a value, beyond what the largest program does.
enum class Edit : uint8_t { hoist, gather, mask, fill, shift, rescale, bound, rewrite };

struct EditKey {
  Match::Place place;
  Edit edit;
  int operand, axis;
  friend auto operator<=>(const EditKey&, const EditKey&) = default;
};

// The edits that other sizes of the class need. An edit is harmless where it is not needed, so making them
// all at every size gives the whole class one program. No result depends on the set being complete.
struct EditSet {
  std::map<EditKey, double> edits;  // with the number that a fill writes
  std::map<EditKey, int> sharing;   // hidden inputs with the same number have had equal values at every probe
  Bridges bridges;
};

// A value of the class program. At the real positions it equals the exact program's value; elsewhere it may
// hold anything, NaN included.
struct Padded {
  mil::Value value;
  Layout layout;
  int operand = -1;  // which of the current step's it is; -1 for a result

  bool is_padded(int64_t axis) const { return layout[axis].size() < value.dim(axis); }
};

struct HiddenInput {
  mil::Value value;
  mil::ConstantRef data;
  int group;  // see EditSet::sharing; -1 if no probe had it
};

struct Walk {
  Walk(mil::Context& context, const mil::Program& largest, EditSet edit_set)
      : largest(largest), builder(context, largest.node_names), edit_set(std::move(edit_set)) {}

  // A constant of the exact program as it was last laid out. Each layer reads the same mask.
  struct Placed {
    Layout layout;
    mil::ConstantRef data;  // padded
    bool differs;           // from the largest program's, at a real position
  };

  const mil::Program& largest;
  mil::Builder builder;
  EditSet edit_set;
  std::vector<HiddenInput> hidden;
  std::map<EditKey, int> hidden_index;
  // These two by the ids of the exact value and the largest.
  std::map<std::pair<int, int>, Padded> computed;
  std::map<std::pair<int, int>, Placed> placed;
};

}  // namespace coreml_ep::padding
