#include "cpu/steps/matmul/lowp_weight.h"

#include <bit>
#include <cmath>
#include <cstring>

#include "cpu/kernels/lowp.h"
#include "cpu/machine/isa.h"
#include "cpu/steps/elementwise/quantization.h"

namespace coreml_ep::cpu {
namespace {

const SumKernels& table() { return kernels<SumKernels>(); }

uint8_t flip_of(DType dtype) { return dtype == DType::uint8 ? 128 : 0; }

template <class T>
T* writable(const T* part) {
  return const_cast<T*>(part);
}

// Calls visit(index of an element, its byte offset among the panels) for every element.
template <class Visit>
void for_elements(const NarrowLayout& layout, const Visit& visit) {
  const int64_t panel = table().panel, padded = layout.padded_columns();
  for (int64_t row = 0; row < layout.groups * layout.depth(); ++row) {
    const int64_t byte = row % layout.run * layout.element_size;
    const int64_t word = row / layout.run % layout.runs * layout.words() + byte / 4;
    for (int64_t first = 0; first < layout.columns; first += panel) {
      const int64_t start = layout.panel_offset(row / layout.depth(), first) +
                            4 * word * std::min(panel, padded - first) + byte % 4;
      for (int64_t i = 0; i < std::min(panel, layout.columns - first); ++i)
        visit(row * layout.columns + first + i, start + 4 * i);
    }
  }
}

// These weights have room to be stored less their zero points.
void pack_depthwise(const NarrowLayout& layout, const uint8_t* data, DType dtype,
                    const NarrowWeight& weight) {
  std::memset(writable(weight.panels), 0, layout.panel_offset(1, 0));
  for_elements(layout, [&](int64_t index, int64_t offset) {
    const int64_t column = index % layout.columns;
    const int32_t value = static_cast<int8_t>(data[index] ^ flip_of(dtype)) - weight.zeros[column];
    std::memcpy(writable(weight.panels) + offset, &value, sizeof value);
    writable(weight.column_sums)[column] += value;
  });
}

bool is_ordered(const NarrowLayout& layout) { return layout.element_size == 1 && !features().int8_dot; }

void pack_panels(const NarrowLayout& layout, const uint8_t* data, DType dtype, const NarrowWeight& weight,
                 const Threads& threads) {
  const int64_t panel = table().panel, panels = mil::ceil_div(layout.columns, panel);
  threads.for_ranges(layout.groups * panels, 2 * layout.depth() * panel, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t group = i / panels, first = i % panels * panel;
      const int64_t run_bytes = 4 * layout.words() * std::min(panel, layout.padded_columns() - first);
      int32_t* order = writable(weight.order) + layout.order_offset(group, first);
      for (int64_t run = 0; run < layout.runs; ++run) {
        table().pack(data + (group * layout.runs + run) * layout.run * layout.columns + first, layout.columns,
                     layout.run, std::min(panel, layout.columns - first), flip_of(dtype),
                     writable(weight.panels) + layout.panel_offset(group, first) + run * run_bytes,
                     writable(weight.column_sums) + group * layout.columns + first,
                     is_ordered(layout) ? order + run * (layout.words() + 1) : nullptr);
      }
    }
  });
}

// Rounds to nearest, ties to even. NaN stays NaN.
void pack_bfloat16(const NarrowLayout& layout, const float* data, std::byte* out) {
  std::memset(out, 0, layout.bytes());
  for_elements(layout, [&](int64_t index, int64_t offset) {
    const auto bits = std::bit_cast<uint32_t>(data[index]);
    const uint16_t half = std::isnan(data[index]) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    std::memcpy(out + offset, &half, sizeof half);
  });
}

}  // namespace

int64_t NarrowLayout::padded_columns() const { return mil::round_up(columns, table().lanes); }

int64_t NarrowLayout::order_offset(int64_t group, int64_t column) const {
  if (!is_ordered(*this)) return 0;
  const int64_t panel = table().panel;
  return (group * mil::ceil_div(columns, panel) + column / panel) * runs * (words() + 1);
}

size_t NarrowLayout::bytes() const {
  return panel_offset(groups, 0) + (2 * groups * columns + order_offset(groups, 0)) * sizeof(int32_t) +
         sizeof(bool);
}

NarrowWeight::NarrowWeight(const NarrowLayout& layout, const std::byte* memory)
    : panels(memory),
      column_sums(reinterpret_cast<const int32_t*>(memory + layout.panel_offset(layout.groups, 0))),
      zeros(column_sums + layout.groups * layout.columns),
      order(zeros + layout.groups * layout.columns),
      has_zeros(reinterpret_cast<const bool*>(order + layout.order_offset(layout.groups, 0))) {}

void pack_integers(const NarrowLayout& layout, const uint8_t* data, DType dtype, const ZeroPoints& zeros,
                   std::byte* out, const Threads& threads) {
  const NarrowWeight weight(layout, out);
  bool& has_zeros = *writable(weight.has_zeros) = false;
  for (int64_t i = 0; i < layout.groups * layout.columns; ++i) {
    const auto zero = static_cast<int32_t>(element_of(zeros.data, dtype, i % zeros.count)) - flip_of(dtype);
    writable(weight.column_sums)[i] = 0;
    writable(weight.zeros)[i] = zero;
    has_zeros |= zero != 0 && layout.element_size == 1;
  }
  if (layout.element_size == 1) {
    pack_panels(layout, data, dtype, weight, threads);
  } else {
    pack_depthwise(layout, data, dtype, weight);
  }
}

mil::Bytes pack_constant(const NarrowLayout& layout, Value weight, Value zero_point) {
  const DType dtype = weight.dtype();
  mil::Key key("low precision", dtype, zero_point ? zero_point.constant() : nullptr);
  key.add_bytes(&layout, sizeof layout);
  bool made = false;
  mil::Bytes packed = weight.constant()->derived<std::byte>(key, [&] {
    const mil::Bytes raw = weight.constant()->bytes(),
                     zeros = zero_point ? zero_point.constant()->bytes() : nullptr;
    auto memory = mil::allocate(layout.bytes());
    if (dtype == DType::fp32) {
      pack_bfloat16(layout, reinterpret_cast<const float*>(raw.get()), memory.get());
    } else {
      pack_integers(layout, reinterpret_cast<const uint8_t*>(raw.get()), dtype,
                    {zeros.get(), zero_point ? zero_point.count() : 1}, memory.get(), {});
    }
    made = true;
    return memory;
  });
  if (made && layout.element_size == 1) {
    weight.constant()->release([=](std::byte* out) {
      for_elements(layout, [&](int64_t index, int64_t offset) {
        out[index] = packed.get()[offset] ^ std::byte{flip_of(dtype)};
      });
    });
  }
  return packed;
}

}  // namespace coreml_ep::cpu
