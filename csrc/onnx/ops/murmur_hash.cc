// MurmurHash3 of numbers.
#include "mil/ops/murmur_hash.h"

#include "onnx/node.h"

namespace coreml_ep::onnx {
namespace {

Emitter murmur_hash(Node& node) {
  const int64_t seed = node.integer("seed", 0);
  node.ignore("positive");  // the output's type tells
  node.only_on_cpu("Core ML has no operations on bits");
  return
      [=, dtype = node.output_type(0)](Builder&, Inputs in) { return mil::murmur_hash(in[0], seed, dtype); };
}

const Operators kOperators{{"com.microsoft.MurmurHash3", murmur_hash}};

}  // namespace
}  // namespace coreml_ep::onnx
