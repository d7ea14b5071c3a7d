// The copies that ONNX Runtime inserts between devices, which stay in a model that it saves. All values here
// are on the host.
#include "onnx/vocabulary.h"

namespace coreml_ep::onnx {
namespace {

Value same(Value x) { return x; }

const Operators kOperators{{"MemcpyFromHost", unary(same)}, {"MemcpyToHost", unary(same)}};

}  // namespace
}  // namespace coreml_ep::onnx
