// GatherPacked, which looks up embeddings in a table that is packed as in a GGUF file.
#include "mil/ggml_formats.h"
#include "mil/ops/coded_tables.h"
#include "mil/ops/elementwise.h"
#include "onnx/node.h"

namespace coreml_ep::onnx {
namespace {

// Elements. Core ML needs the whole table decoded, which takes up to 15 times the memory.
constexpr int64_t kLargestDecodedTable = int64_t{1} << 26;

Emitter gather_packed(Node& node) {
  const int64_t id = node.require<int64_t>("packed_type"), width = node.require<int64_t>("K");
  const mil::GgmlFormat* format = mil::find_ggml_format(id);
  if (!format) node.refuse("its packed_type, ", id, ", is unknown");
  if (width < 1 || width > mil::kMaxElements || width % format->elements != 0)
    node.refuse("its K, ", width, ", is not whole blocks of ", format->name);
  node.ignore("output_dtype");  // the output's type says the same
  const DType dtype = node.output_type(0);
  const GraphValue& table = node.input(0);
  if (!table.is_constant) {
    node.only_on_cpu("Core ML cannot decode a packed table that is not a constant");
  } else if (table.shape && !table.shape->empty() && (*table.shape)[0] > kLargestDecodedTable / width) {
    node.only_on_cpu("its table is too large to decode for Core ML");
  }
  return [=](Builder&, Inputs in) {
    const Value ids = in[1];
    const int64_t bytes = width / format->elements * format->bytes;
    if (in[0].rank() != 2 || in[0].dim(1) != bytes)
      fail("the table ", in[0].shape(), " must have rows of ", bytes, " bytes, for ", width, " values of ",
           format->name);
    if (in[0].dim(0) == 0 && ids.count() > 0) fail("the table has no rows");
    // An id that is out of range, or negative, chooses the first row.
    const Value zero = like(ids, 0);
    const Value valid =
        mil::logical_and(mil::greater_equal(ids, zero), mil::less(ids, like(ids, in[0].dim(0))));
    return mil::cast(mil::gather_packed(in[0], mil::select(valid, ids, zero), id), dtype);
  };
}

const Operators kOperators{{"com.microsoft.GatherPacked", gather_packed}};

}  // namespace
}  // namespace coreml_ep::onnx
