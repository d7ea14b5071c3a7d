// A run's input shapes and needed values as one list of numbers, its sizes, and programs for other such
// lists.
#pragma once

#include "runtime/importer.h"

namespace coreml_ep::runtime {

// Where a size comes from.
struct SizeLabel {
  size_t input;
  std::optional<int64_t> axis;  // none for an element of a needed value
  std::string name;             // that the model gives the axis, if any
};

// It only points at the partition and the inputs.
struct Signature {
  const Importer& importer;
  std::span<const Tensor> inputs;

  // For each input its shape, then its elements if they decide a shape.
  std::vector<double> sizes() const;
  std::vector<SizeLabel> labels() const;

  mil::Program build() const { return importer.build(inputs); }
  // Fails if the model cannot take these sizes.
  mil::Program build(std::span<const double> other_sizes) const;
};

}  // namespace coreml_ep::runtime
