// An engine is one way to multiply by a weight. It owns the weight's packing and computes the product.
// To add one, derive from Engine in a file of its own, and list the function that offers it in engine.cc.
#pragma once

#include "cpu/ops/product.h"
#include "cpu/steps/matmul/gemm.h"
#include "cpu/steps/matmul/packing.h"

namespace coreml_ep::cpu {

// The epilogue of one op, to be completed with the operands of each run.
class EpilogueOf {
 public:
  explicit EpilogueOf(const Product& product);
  Epilogue operator()(const Call& call) const;

 private:
  Activation activation_;
  int64_t columns_, scale_count_;
  std::optional<size_t> bias_;  // which operand it is
  bool has_residual_;
};

// Made for one op at one shape. Several runs may use it at once.
class Engine {
 public:
  virtual ~Engine() = default;
  virtual size_t scratch_bytes() const = 0;
  // The residual may be the result's own memory.
  virtual void run(const Call& call) const = 0;
  bool holds_weight() const { return weight_ != nullptr; }

 protected:
  explicit Engine(const Product& product) : epilogue_(product) {}

  // Does nothing for a computed weight, which `run` then finds among its operands.
  template <WeightLayout Layout>
  void pack_if_constant(const Product& p, const Layout& layout) {
    const auto constant = [](Value v) { return v ? v.constant() : nullptr; };
    if (p.weight.constant() && (!p.weight_zero || p.weight_zero.constant()))
      weight_ = pack_once(layout, p.weight.constant(), constant(p.weight_scale), constant(p.weight_zero));
  }
  template <class T = float>
  const T* packed_weight() const {
    return reinterpret_cast<const T*>(weight_.get());
  }

  EpilogueOf epilogue_;

 private:
  mil::Bytes weight_;
};

// Gives an engine for the product, or null to leave it to the next in the list.
using EngineOffer = std::unique_ptr<Engine>(const Product& product);

}  // namespace coreml_ep::cpu
