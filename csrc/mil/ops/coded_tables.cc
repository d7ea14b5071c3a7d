#include "mil/ops/coded_tables.h"

#include "mil/builder.h"
#include "mil/ggml_formats.h"
#include "mil/ops/quantized.h"
#include "mil/ops/tensor.h"

namespace coreml_ep::mil::detail {

void gather_packed_type(const Op& op, OutputTypes& out) {
  const GgmlFormat* format = find_ggml_format(op.integer("format"));
  if (!format) fail("there is no packed format ", op.integer("format"));
  if (op[0].dtype() != DType::uint8 || op[0].rank() != 2 || op[0].dim(1) % format->bytes != 0)
    fail("the rows of ", op[0].type(), " are not blocks of ", format->name);
  if (op[1].dtype() != DType::int32 && op[1].dtype() != DType::int64)
    fail("indices cannot be ", op[1].dtype());
  Shape shape = op[1].shape();
  shape.push_back(op[0].dim(1) / format->bytes * format->elements);
  out.add(DType::fp32, shape);
}

Values expand_gather_packed(const Op& op) {
  const ConstantRef& table = op[0].constant();
  if (!table) return refuse_on_core_ml(op);
  const GgmlFormat* format = find_ggml_format(op.integer("format"));
  const auto decode = [=, blocks = op[0].count() / format->bytes](std::byte* out) {
    format->decode(reinterpret_cast<const uint8_t*>(table->bytes().get()), blocks,
                   reinterpret_cast<float*>(out));
  };
  const Type type{DType::fp32, {op[0].dim(0), op.output().dim(-1)}};
  return {gather(op[0].builder().generated(type, Key("unpacked", format->id, table), decode), op[1], 0)};
}

void gather_coded_type(const Op& op, OutputTypes& out) {
  gather_type(op, out);
  out.types[0].dtype = working_type(op[0].dtype());
}

Value simpler_gather_coded(const Op& op) {
  const bool is_plain = !is_coded(op[0].dtype()) || (op[0].constant() && is_nibble(op[0].dtype()));
  return is_plain ? gather(widen_nibbles(op[0]), op[1], op.integer("axis")) : Value();
}

}  // namespace coreml_ep::mil::detail
