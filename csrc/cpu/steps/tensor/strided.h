// Walking and copying tensors through strides, which count elements and may be zero or negative.
#pragma once

#include "cpu/step.h"

namespace coreml_ep::cpu {

// The strides that read a dense `shape` as if it were broadcast to `target`.
Ints broadcast_strides(const Shape& shape, const Shape& target);

// Drops unit axes and merges neighbours that every set of strides walks as one. Unit axes are then put in
// front until there are `min_rank`.
void merge_axes(Ints& sizes, std::span<Ints* const> strides, size_t min_rank);

inline int64_t offset_of(const Ints& index, const Ints& strides) {
  int64_t offset = 0;
  for (size_t axis = 0; axis < index.size(); ++axis) offset += index[axis] * strides[axis];
  return offset;
}

// The indices of a shape in row-major order, from a flat position on.
class Odometer {
 public:
  Odometer(const Ints& sizes, int64_t position) : sizes_(sizes), index_(sizes.size(), 0) {
    for (size_t axis = sizes.size(); position > 0 && axis-- > 0; position /= sizes[axis])
      index_[axis] = position % sizes[axis];
  }
  const Ints& index() const { return index_; }
  void advance() {
    for (size_t axis = index_.size(); axis-- > 0; index_[axis] = 0) {
      if (++index_[axis] < sizes_[axis]) return;
    }
  }

 private:
  Ints sizes_, index_;
};

// Calls `visit` with an unsigned integer of 1, 2, 4 or 8 bytes, which moves any element of that size.
template <class Visit>
auto with_word_type(size_t bytes, const Visit& visit) {
  if (bytes == 8) return visit(uint64_t{});
  if (bytes == 4) return visit(uint32_t{});
  return bytes == 2 ? visit(uint16_t{}) : visit(uint8_t{});
}

// Calls body(outer index, first column, columns) on all threads, for groups of kWidth columns of a tensor's
// inner axes. An element costs about `cost` float additions.
template <int64_t kWidth, class Body>
void for_columns(const Threads& threads, const mil::AxisSplit& split, int64_t cost, const Body& body) {
  const int64_t groups = mil::ceil_div(split.inner, kWidth);
  const int64_t group_cost = split.size * std::min(split.inner, kWidth) * cost;
  threads.for_ranges(split.outer * groups, group_cost, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t column = i % groups * kWidth;
      body(i / groups, column, std::min(kWidth, split.inner - column));
    }
  });
}

template <class Byte>
struct Matrix {
  Byte* data;
  int64_t row_step, step;
};

void copy_matrix(size_t element_size, int64_t rows, int64_t columns, Matrix<const std::byte> from,
                 Matrix<std::byte> to);

// A copy between two strided views of the same shape, cut into matrices that suit their layouts.
class StridedCopy {
 public:
  struct View {
    int64_t offset;
    Ints strides;
  };

  StridedCopy(size_t element_size, const Shape& shape, const View& from, const View& to);
  void run(const void* from, void* to, const Threads& threads) const;

 private:
  size_t element_size_;
  Ints sizes_;
  View from_, to_;
};

}  // namespace coreml_ep::cpu
