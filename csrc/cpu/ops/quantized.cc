#include "cpu/ops/quantized.h"

#include <cstring>

#include "mil/ops/quantized.h"
#include "mil/ops/tensor.h"

namespace coreml_ep::cpu {

Value transpose_weight(Value matrix) {
  if (!mil::is_nibble(matrix.dtype())) return mil::transpose(matrix, {1, 0});
  const int64_t rows = matrix.dim(0), columns = matrix.dim(1);
  const mil::Type type{matrix.dtype(), {columns, rows}};
  const auto fill = [=, source = matrix.constant()](std::byte* out) {
    const mil::Bytes bytes = source->bytes();
    std::memset(out, 0, type.bytes());
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t from = row * columns, to = row; to < rows * columns; ++from, to += rows)
        out[to / 2] |= (bytes.get()[from / 2] >> (from % 2 * 4) & std::byte{15}) << (to % 2 * 4);
    }
  };
  return matrix.builder().generated(type, mil::Key("transposed", matrix.constant()), fill);
}

void look_up_type(const Op& op, mil::OutputTypes& out) { out.add(op[1].dtype(), op[0].shape()); }

void gather_blockwise_type(const Op& op, mil::OutputTypes& out) {
  Shape shape = op[3].shape();
  shape.append(op[0].shape().from(1));
  out.add(op[1].dtype(), shape);
}

std::optional<Affine> affine_of(const Op& op) {
  if (!op.is(mil::quantize) && !op.is(mil::dequantize)) return std::nullopt;
  const auto scale = op[1].scalar(), zero_point = op[2] ? op[2].scalar() : 0.0;
  if (!scale || !zero_point) return std::nullopt;
  const DType quantized = (op.is(mil::quantize) ? op.output() : op[0]).dtype();
  return Affine{static_cast<float>(*scale), static_cast<int32_t>(*zero_point), quantized == DType::int8};
}

}  // namespace coreml_ep::cpu
