// The attributes that LinearAttention and GatedDeltaNet share.
#pragma once

#include "onnx/node.h"

namespace coreml_ep::onnx {

struct UpdateRule {
  static constexpr size_t kDecay = 4, kBeta = 5;  // inputs of both operators

  explicit UpdateRule(Node& node);
  double scale(int64_t key_size) const;  // of the output

  bool gated = false;  // the state decays by the input kDecay
  bool delta = false;  // a token corrects the state at the rate kBeta, and does not just add to it
  float given_scale;
};

}  // namespace coreml_ep::onnx
