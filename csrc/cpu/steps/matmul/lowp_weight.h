// The right operand of a narrow product, packed into the panels of kernels/lowp.h.
#pragma once

#include "cpu/step.h"

namespace coreml_ep::cpu {

// `groups` matrices of [runs * run, columns] elements. Each run is padded with zeros to whole words.
struct NarrowLayout {
  int64_t groups, runs, run, columns;
  int64_t element_size;  // of a packed element: 1 for int8, 2 for bf16, 4 for a depthwise weight

  int64_t depth() const { return runs * run; }
  int64_t words() const { return mil::ceil_div(run * element_size, 4); }  // of a run
  int64_t column_bytes() const { return 4 * runs * words(); }
  int64_t padded_columns() const;
  int64_t panel_offset(int64_t group, int64_t column) const {
    return (group * padded_columns() + column) * column_bytes();
  }
  // Where PanelSums::order starts for the panel that holds a column. Only the plain multiplier has any.
  int64_t order_offset(int64_t group, int64_t column) const;
  size_t bytes() const;  // of a NarrowWeight
};

// A view of the panels and of what follows them in memory.
struct NarrowWeight {
  NarrowWeight(const NarrowLayout& layout, const std::byte* memory);

  const std::byte* panels;
  const int32_t *column_sums, *zeros;  // [groups, columns]
  const int32_t* order;
  const bool* has_zeros;  // some zero point is not 0
};

// 8-bit zero points: none, or `count` of them that repeat along the columns of all groups.
struct ZeroPoints {
  const void* data;
  int64_t count;
};

void pack_integers(const NarrowLayout& layout, const uint8_t* data, DType dtype, const ZeroPoints& zeros,
                   std::byte* out, const Threads& threads);
// The packed form of a constant, made once for all shapes. `zero_point` is null or constant.
mil::Bytes pack_constant(const NarrowLayout& layout, Value weight, Value zero_point);

}  // namespace coreml_ep::cpu
