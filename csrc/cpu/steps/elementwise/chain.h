// Runs elementwise ops, several at a time. A tree of them whose inner values have no other reader becomes
// one step, which takes the data through all of them in blocks that stay in the first-level cache.
#pragma once

#include "cpu/step.h"

namespace coreml_ep::cpu {

class Chains {
 public:
  explicit Chains(const mil::Program& program);

  bool joins_its_user(const Op& op) const { return inner_[op.output().id()]; }
  bool ends_one(const Op& op) const;
  // The step for the chain that ends in `last`, and the values that it reads.
  Step prepare(const Op& last, Values& inputs) const;

 private:
  std::vector<bool> inner_;  // by value
};

}  // namespace coreml_ep::cpu
