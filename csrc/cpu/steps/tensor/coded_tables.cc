// The steps that gather slices of a table and decode them. Threads share the slices.
#include "mil/ops/coded_tables.h"

#include "cpu/step.h"
#include "mil/ggml_formats.h"

namespace coreml_ep::cpu {
namespace {

// Reads the second operand, whose elements choose among `size` slices.
auto index_reader(const Op& op, int64_t size) {
  return [size, wide = op[1].dtype() == DType::int64](const Call& call, int64_t i) {
    const int64_t index = wide ? call.in<int64_t>(1)[i] : call.in<int32_t>(1)[i];
    if (index < 0 || index >= size) fail("the index ", index, " is out of range for an axis of size ", size);
    return index;
  };
}

Step gather_packed(const Op& op) {
  const mil::GgmlFormat format = *mil::find_ggml_format(op.integer("format"));
  const int64_t bytes = op[0].dim(1), width = op.output().dim(-1), count = op[1].count();
  return {[=, index = index_reader(op, op[0].dim(0))](const Call& call) {
    call.threads.for_ranges(count, 8 * width, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i)
        format.decode(call.in<uint8_t>(0) + index(call, i) * bytes, bytes / format.bytes,
                      call.out() + i * width);
    });
  }};
}

// Decodes `count` elements from `first` on, to the start of `out`. The first may lie within a byte.
void decode_slice(DType dtype, const std::byte* codes, int64_t first, int64_t count, std::byte* out) {
  const int64_t bits = mil::bits_of(dtype);
  const size_t size = mil::size_of(mil::working_type(dtype));
  for (; count > 0 && first * bits % 8 != 0; ++first, --count, out += size) {
    const int64_t place = first * bits % 8 / bits;
    alignas(float) std::byte of_byte[8 * sizeof(float)];
    mil::decode(dtype, codes + first * bits / 8, place, place + 1, of_byte);
    std::memcpy(out, of_byte + place * size, size);
  }
  mil::decode(dtype, codes + first * bits / 8, 0, count, out);
}

Step gather_coded(const Op& op) {
  const mil::AxisSplit table = mil::split_at(op[0].shape(), op.integer("axis"));
  const DType dtype = op[0].dtype();
  const int64_t count = op[1].count();
  const size_t bytes = table.inner * mil::size_of(op.output().dtype());
  return {[=, index = index_reader(op, table.size)](const Call& call) {
    call.threads.for_ranges(table.outer * count, 8 * table.inner, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const int64_t slice = i / count * table.size + index(call, i % count);
        decode_slice(dtype, call.in<std::byte>(0), slice * table.inner, table.inner,
                     call.out<std::byte>() + i * bytes);
      }
    });
  }};
}

const Steps kSteps{{&mil::gather_packed, gather_packed}, {&mil::gather_coded, gather_coded}};

}  // namespace
}  // namespace coreml_ep::cpu
