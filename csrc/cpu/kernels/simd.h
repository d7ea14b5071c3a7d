// The start of every vector kernel file. Such a file keeps its code in an unnamed namespace and ends with
//   template <> const Table& table_for<Table, kIsa>() { static constexpr Table table{...}; return table; }
// It calls no inline function from outside Highway: the linker could give its wide copy to baseline code.
#pragma once

#include <hwy/highway.h>

#include "cpu/machine/isa.h"

namespace coreml_ep::cpu {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr Isa kIsa = Isa::COREML_EP_ISA;

using Floats = hn::ScalableTag<float>;
using Vec = hn::Vec<Floats>;
constexpr Floats kF;
constexpr int64_t kLanes = hn::MaxLanes(kF);

// The first `count` lanes, at most kLanes; the others load as zero and are not touched in memory.
HWY_INLINE HWY_MAYBE_UNUSED Vec load(const float* from, int64_t count = kLanes) {
  return count >= kLanes ? hn::LoadU(kF, from) : hn::LoadN(kF, from, count);
}
HWY_INLINE HWY_MAYBE_UNUSED void store(Vec v, float* to, int64_t count = kLanes) {
  count >= kLanes ? hn::StoreU(v, kF, to) : hn::StoreN(v, kF, to, count);
}
HWY_INLINE HWY_MAYBE_UNUSED Vec splat(float value) { return hn::Set(kF, value); }

// Calls body(offset, count) for each vector of [0, size). The count is constant for all but the last.
template <class Body>
HWY_INLINE void for_vectors(int64_t size, const Body& body) {
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) body(i, kLanes);
  if (i < size) body(i, size - i);
}

}  // namespace
}  // namespace coreml_ep::cpu
