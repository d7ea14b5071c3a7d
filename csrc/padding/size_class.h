// One program for a range of input sizes, which gives at each size what the exact program gives.
// It is the program of the largest size, with the masks that keep the padding out of every real element.
#pragma once

#include "padding/walk.h"

namespace coreml_ep::padding {

// What the host does to run one size on a class program.
struct Fit {
  struct Output {
    mil::Type type;  // exact
    // A computed output is cropped from the class program's next output. Any other is given.
    std::optional<Layout> layout;
    std::optional<size_t> input;
    mil::Bytes constant;
  };

  // The exact program's inputs, which lie in a corner of the class program's. Its other inputs follow them.
  std::vector<mil::Type> inputs;
  std::vector<mil::Bytes> hidden;
  std::vector<size_t> hidden_bytes;
  std::vector<Output> outputs;
};

struct ClassProgram {
  mil::Program program;
  Fit fit;
};

// Safe to use from several threads.
class SizeClass {
 public:
  // The probes are programs of other sizes in the class. They show which edits the class will need.
  SizeClass(std::shared_ptr<mil::Context> context, std::shared_ptr<const mil::Program> largest,
            std::span<const mil::Program* const> probes);

  // Sizes that need no edit beyond the probes' get equal programs. Throws Refusal.
  ClassProgram pad(const mil::Program& exact) const;

 private:
  std::shared_ptr<mil::Context> context_;
  std::shared_ptr<const mil::Program> largest_;
  EditSet edit_set_;
};

}  // namespace coreml_ep::padding
