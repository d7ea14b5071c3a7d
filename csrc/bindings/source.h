// What Python holds of a partition's programs before they are legalised.
#pragma once

#include "runtime/signature.h"

namespace coreml_ep::bindings {

// A program with all that it needs, so it may outlive its session.
struct Source {
  std::shared_ptr<mil::Context> context;
  std::shared_ptr<const mil::Program> program;
};

// Gives a run's signature, or fails if the run has ended.
struct SignatureView {
  std::function<runtime::Signature()> get;
};

}  // namespace coreml_ep::bindings
