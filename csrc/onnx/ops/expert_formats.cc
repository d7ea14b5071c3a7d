#include "onnx/ops/expert_formats.h"

#include <array>

#include "mil/ops/elementwise.h"
#include "mil/ops/tensor.h"
#include "onnx/ops/packed_bits.h"

namespace coreml_ep::onnx {
namespace {

// For each of the bytes, element(byte, i) for i below kCount, along a new last axis.
template <size_t kCount, class Element>
Value decode_bytes(Value bytes, const Element& element) {
  std::array<uint8_t, 256 * kCount> table{};
  for (size_t i = 0; i < table.size(); ++i) table[i] = element(i / kCount, i % kCount);
  const Value rows = bytes.builder().constant({DType::uint8, {256, kCount}}, table.data());
  return mil::gather(rows, mil::cast(bytes, DType::int32), 0);
}

Value as_nibbles_if_constant(Value codes) {
  return codes.constant() ? mil::cast(codes, DType::uint4) : codes;
}

void expect_size(Value packed, int64_t bits, const Shape& shape) {
  if (shape[1] % 8 != 0 || packed.count() * 8 != mil::product(shape) * bits)
    fail(packed.shape(), " bytes do not hold ", shape, " values of ", bits, " bits");
}

}  // namespace

// Three bytes hold eight elements, low bits first. Each byte adds its bits to the elements that it touches.
Value unpack_three_bits(Value packed, const Shape& shape) {
  expect_size(packed, 3, shape);
  const Value triples = mil::reshape(packed, {packed.count() / 3, 3});
  Value codes;
  for (int64_t place = 0; place < 3; ++place) {
    const Value part = decode_bytes<8>(slice(triples, 1, place, place + 1),
                                       [=](size_t byte, size_t i) { return byte << 8 * place >> 3 * i & 7; });
    codes = codes ? codes + part : part;
  }
  return as_nibbles_if_constant(mil::reshape(codes, shape));
}

// A tile has 64 columns of as many rows as 16 bits have elements. Within a row, 16 bits hold elements that
// are 8 columns apart.
Value unpack_gpu_tiles(Value packed, int64_t bits, const Shape& shape) {
  constexpr int64_t kColumns = 64, kApart = 8;
  const int64_t rows = 16 / bits;
  if (shape[0] % rows != 0 || shape[1] % kColumns != 0)
    fail("the prepacked weights ", shape, " are not whole tiles of ", rows, " by ", kColumns);
  const Value stored =
      mil::reshape(mil::cast(unpack(packed, bits, shape), DType::uint8),
                   {shape[0] / rows, shape[1] / kColumns, rows, kColumns / kApart / rows, kApart, rows});
  return as_nibbles_if_constant(mil::reshape(mil::transpose(stored, {0, 2, 1, 3, 5, 4}), shape));
}

Value unpack_fp4_as_halves(Value packed, const Shape& shape) {
  expect_size(packed, 4, shape);
  const auto element = [](size_t byte, size_t i) {
    constexpr int kHalves[] = {0, 1, 2, 3, 4, 6, 8, 12};  // the fourth bit is the sign
    const size_t code = byte >> 4 * i & 15;
    return code < 8 ? 128 + kHalves[code] : 128 - kHalves[code - 8];
  };
  return mil::reshape(decode_bytes<2>(packed, element), shape);
}

}  // namespace coreml_ep::onnx
