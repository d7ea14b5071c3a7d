// Reads a text attribute that names one of a few alternatives.
#pragma once

#include "onnx/node.h"

namespace coreml_ep::onnx {

// The enumerator whose position the attribute's value has in `names`: the first if it is absent.
// "new|old" gives two spellings of one alternative.
template <class Enum>
Enum choice(Node& node, std::string_view attribute, std::initializer_list<std::string_view> names) {
  const std::string value = node.text(attribute, "");
  int position = 0;
  for (std::string_view name : names) {
    const size_t bar = name.find('|');
    if (value.empty() || value == name.substr(0, bar) || value == name.substr(bar + 1)) {
      return static_cast<Enum>(position);
    }
    ++position;
  }
  node.refuse("its ", attribute, ", ", value, ", is unknown");
}

}  // namespace coreml_ep::onnx
