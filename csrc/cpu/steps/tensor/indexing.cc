// Gather and scatter. A tensor is seen as [outer, size, inner] around the indexed axis, and each index is
// checked as it is used.
#include <cmath>
#include <cstring>

#include "cpu/steps/tensor/strided.h"
#include "mil/ops/tensor.h"

namespace coreml_ep::cpu {
namespace {

using mil::AxisSplit;

inline int64_t checked(int64_t index, int64_t size) {
  const int64_t wrapped = index < 0 ? index + size : index;
  if (static_cast<uint64_t>(wrapped) >= static_cast<uint64_t>(size)) [[unlikely]] {
    fail("index ", index, " is out of range for a size of ", size);
  }
  return wrapped;
}

// Either type of indices. The branch is always predicted, and it halves the number of loops to compile.
struct Indices {
  const void* data;
  bool wide;
  int64_t operator[](int64_t i) const {
    return wide ? static_cast<const int64_t*>(data)[i] : static_cast<const int32_t*>(data)[i];
  }
};

// What all four ops have in common: `count` indices along the axis of `data`.
struct Layout {
  Layout(const Op& op, Value dense)
      : data(mil::split_at(op[0].shape(), op.integer("axis"))),
        count(dense.count() / (data.outer * data.inner)),
        element(static_cast<int64_t>(mil::size_of(op[0].dtype()))),
        wide(op[1].dtype() == DType::int64) {
    if (element == 0) fail("cannot index a tensor of ", op[0].dtype());
  }
  Indices indices(const Call& call) const { return {call.inputs[1], wide}; }

  AxisSplit data;
  int64_t count, element;
  bool wide;
};

using RangeLoop = void (*)(const Layout& layout, const Call& call, int64_t begin, int64_t end);

// Copies the output rows [begin, end). A row has kBytes bytes, or any number if that is 0.
template <int64_t kBytes>
void gather_rows(const Layout& layout, const Call& call, int64_t begin, int64_t end) {
  const int64_t bytes = kBytes ? kBytes : layout.data.inner * layout.element;
  const int64_t size = layout.data.size, count = layout.count;
  const Indices indices = layout.indices(call);
  std::byte* out = call.out<std::byte>() + begin * bytes;
  for (int64_t outer = begin / count; outer * count < end; ++outer) {
    const std::byte* table = call.in<std::byte>(0) + outer * size * bytes;
    const int64_t last = std::min(count, end - outer * count);
    for (int64_t i = std::max<int64_t>(0, begin - outer * count); i < last; ++i, out += bytes) {
      std::memcpy(out, table + checked(indices[i], size) * bytes, bytes);
    }
  }
}

Step gather(const Op& op) {
  const Layout layout(op, op.output());
  const int64_t bytes = layout.data.inner * layout.element;
  const RangeLoop loop = bytes == 1    ? gather_rows<1>
                         : bytes == 2  ? gather_rows<2>
                         : bytes == 4  ? gather_rows<4>
                         : bytes == 8  ? gather_rows<8>
                         : bytes == 16 ? gather_rows<16>
                                       : gather_rows<0>;
  return {[=](const Call& call) {
    call.threads.for_ranges(layout.data.outer * layout.count, 8 + bytes / 4,
                            [&](int64_t begin, int64_t end) { loop(layout, call, begin, end); });
  }};
}

// Fills the output rows [begin, end), each of `inner` elements.
template <class T>
void gather_elements(const Layout& layout, const Call& call, int64_t begin, int64_t end) {
  const int64_t size = layout.data.size, inner = layout.data.inner, count = layout.count;
  const Indices indices = layout.indices(call);
  T* out = call.out<T>();
  for (int64_t row = begin, at = begin * inner; row < end;) {
    const int64_t outer = row / count;
    const T* table = call.in<T>(0) + outer * size * inner;
    const int64_t last = std::min(end, (outer + 1) * count);
    for (; inner == 1 && row < last; ++row) out[row] = table[checked(indices[row], size)];
    for (; row < last; ++row) {
      for (int64_t i = 0; i < inner; ++i, ++at) out[at] = table[checked(indices[at], size) * inner + i];
    }
  }
}

Step gather_along_axis(const Op& op) {
  const Layout layout(op, op.output());
  const RangeLoop loop = with_word_type(layout.element, []<class T>(T) { return gather_elements<T>; });
  return {[=](const Call& call) {
    call.threads.for_ranges(layout.data.outer * layout.count, 8 * layout.data.inner,
                            [&](int64_t begin, int64_t end) { loop(layout, call, begin, end); });
  }};
}

// Merges `count` updates into their targets.
using Merge = void (*)(std::byte* targets, const std::byte* updates, int64_t count);

template <int64_t kBytes>
void replace(std::byte* targets, const std::byte* updates, int64_t count) {
  if (count == 1) {
    std::memcpy(targets, updates, kBytes);
  } else {
    std::memcpy(targets, updates, count * kBytes);
  }
}

template <class T, class Combine>
void merge(std::byte* targets, const std::byte* updates, int64_t count) {
  T* to = reinterpret_cast<T*>(targets);
  const T* from = reinterpret_cast<const T*>(updates);
  for (int64_t i = 0; i < count; ++i) to[i] = Combine()(to[i], from[i]);
}

// Sums and products use the unsigned type, which wraps.
template <class T, class Wrapping>
Merge arithmetic_merge(std::string_view mode) {
  if (mode == "add") return merge<Wrapping, std::plus<Wrapping>>;
  if (mode == "mul") return merge<Wrapping, std::multiplies<Wrapping>>;
  if (mode == "max") return merge<T, decltype([](T a, T b) { return std::isnan(b) ? b : std::max(a, b); })>;
  return merge<T, decltype([](T a, T b) { return std::isnan(b) ? b : std::min(a, b); })>;
}

Merge merge_for(std::string_view mode, DType dtype) {
  if (mode == "update") return with_word_type(size_of(dtype), []<class T>(T) { return replace<sizeof(T)>; });
  if (dtype == DType::fp32) return arithmetic_merge<float, float>(mode);
  if (dtype == DType::int32) return arithmetic_merge<int32_t, uint32_t>(mode);
  if (dtype == DType::int64) return arithmetic_merge<int64_t, uint64_t>(mode);
  if (dtype == DType::fp64) return arithmetic_merge<double, double>(mode);
  if (dtype == DType::uint32) return arithmetic_merge<uint32_t, uint32_t>(mode);
  if (dtype == DType::uint64) return arithmetic_merge<uint64_t, uint64_t>(mode);
  fail("cannot scatter ", dtype, " in mode ", mode);
}

// Threads share the outer axis only, so updates to one place apply in their order.
template <bool kWholeRows>
Step scatter(const Op& op) {
  const Layout layout(op, op[2]);
  const Merge merge = merge_for(op.text("mode"), op[0].dtype());
  const auto update_block = [=](const Call& call, int64_t outer) {
    const int64_t size = layout.data.size, inner = layout.data.inner, element = layout.element;
    const int64_t row = inner * element, first = outer * layout.count * inner;
    const Indices indices = layout.indices(call);
    const std::byte* data = call.in<std::byte>(0) + outer * size * row;
    const std::byte* update = call.in<std::byte>(2) + first * element;
    std::byte* out = call.out<std::byte>() + outer * size * row;
    if (out != data) std::memcpy(out, data, size * row);
    for (int64_t n = 0; n < layout.count; ++n, update += row) {
      if constexpr (kWholeRows) {
        merge(out + checked(indices[n], size) * row, update, inner);
      } else {
        for (int64_t i = 0; i < inner; ++i) {
          merge(out + checked(indices[first + n * inner + i], size) * row + i * element, update + i * element,
                1);
        }
      }
    }
  };
  return {[=](const Call& call) {
    const int64_t cost = (layout.data.size + 8 * layout.count) * layout.data.inner;
    call.threads.for_ranges(layout.data.outer, cost, [&](int64_t begin, int64_t end) {
      for (int64_t outer = begin; outer < end; ++outer) update_block(call, outer);
    });
  }};
}

const Steps kSteps{
    {&mil::gather, gather},
    {&mil::gather_along_axis, gather_along_axis},
    {&mil::scatter, scatter<true>},
    {&mil::scatter_along_axis, scatter<false>},
};

}  // namespace
}  // namespace coreml_ep::cpu
