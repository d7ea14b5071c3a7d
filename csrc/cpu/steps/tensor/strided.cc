#include "cpu/steps/tensor/strided.h"

#include <cstring>

#include "cpu/kernels/movement.h"
#include "cpu/machine/isa.h"

namespace coreml_ep::cpu {
namespace {

// Elements in one piece of a copy. A transposed piece is nearly square, so both sides use whole cache lines.
constexpr int64_t kPiece = 4096, kTransposedColumns = 64;

template <class T>
void copy_elements(int64_t rows, int64_t columns, Matrix<const std::byte> from, Matrix<std::byte> to) {
  for (int64_t row = 0; row < rows; ++row) {
    const T* source = reinterpret_cast<const T*>(from.data) + row * from.row_step;
    T* target = reinterpret_cast<T*>(to.data) + row * to.row_step;
    if (from.step == 1 && to.step == 1 && columns > 2) {
      std::memcpy(target, source, columns * sizeof(T));
    } else if (from.step == 0 && to.step == 1) {
      std::fill_n(target, columns, T{*source});
    } else {
      for (int64_t i = 0; i < columns; ++i) target[i * to.step] = source[i * from.step];
    }
  }
}

}  // namespace

Ints broadcast_strides(const Shape& shape, const Shape& target) {
  Ints strides(target.size(), 0);
  int64_t stride = 1;
  for (size_t i = 1; i <= shape.size(); ++i) {
    if (shape[shape.size() - i] != 1) strides[target.size() - i] = stride;
    stride *= shape[shape.size() - i];
  }
  return strides;
}

void merge_axes(Ints& sizes, std::span<Ints* const> strides, size_t min_rank) {
  size_t kept = 0;
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    const int64_t size = sizes[axis];
    if (size == 1) continue;
    const bool merges = kept > 0 && std::ranges::all_of(strides, [&](const Ints* s) {
                          return (*s)[kept - 1] == (*s)[axis] * size;
                        });
    if (merges) {
      sizes[kept - 1] *= size;
    } else {
      sizes[kept++] = size;
    }
    for (Ints* s : strides) (*s)[kept - 1] = (*s)[axis];
  }
  sizes.resize(kept);
  while (sizes.size() < min_rank) sizes.insert(0, 1);
  for (Ints* s : strides) {
    s->resize(kept);
    while (s->size() < min_rank) s->insert(0, 0);
  }
}

void copy_matrix(size_t element_size, int64_t rows, int64_t columns, Matrix<const std::byte> from,
                 Matrix<std::byte> to) {
  const MovementKernels& vector = kernels<MovementKernels>();
  if (element_size == 4 && to.step == 1 && columns > 2 && (from.step == 0 || from.step == 1)) {
    return vector.copy_rows(reinterpret_cast<const float*>(from.data), from.row_step, from.step,
                            reinterpret_cast<float*>(to.data), to.row_step, rows, columns);
  }
  if (element_size <= 4 && to.step == 1 && from.row_step == 1 && from.step > 1 && rows > 1 && columns > 1)
    return vector.transpose[element_size / 2](from.data, from.step, to.data, to.row_step, columns, rows);
  with_word_type(element_size, [&]<class T>(T) { copy_elements<T>(rows, columns, from, to); });
}

StridedCopy::StridedCopy(size_t element_size, const Shape& shape, const View& from, const View& to)
    : element_size_(element_size), sizes_(shape), from_(from), to_(to) {
  if (element_size == 0) fail("4-bit tensors cannot be rearranged");
  merge_axes(sizes_, std::array{&from_.strides, &to_.strides}, 2);
  // The axis that is dense in the source becomes the rows, which makes each piece a plain transposition.
  const size_t rows = sizes_.size() - 2, dense = std::ranges::find(from_.strides, 1) - from_.strides.begin();
  if (dense < rows && from_.strides.back() != 0) {
    for (Ints* list : {&sizes_, &from_.strides, &to_.strides}) std::swap((*list)[dense], (*list)[rows]);
  }
}

void StridedCopy::run(const void* from, void* to, const Threads& threads) const {
  const size_t last = sizes_.size() - 1;
  const int64_t rows = sizes_[last - 1], columns = sizes_[last], size = static_cast<int64_t>(element_size_);
  const auto copy = [&](const Ints& at, int64_t height, int64_t width) {
    const auto* source =
        static_cast<const std::byte*>(from) + (from_.offset + offset_of(at, from_.strides)) * size;
    auto* target = static_cast<std::byte*>(to) + (to_.offset + offset_of(at, to_.strides)) * size;
    copy_matrix(size, height, width, {source, from_.strides[last - 1], from_.strides[last]},
                {target, to_.strides[last - 1], to_.strides[last]});
  };
  if (last == 1 && rows * columns <= kPiece) return copy({}, rows, columns);

  const bool transposes = from_.strides[last - 1] == 1 && from_.strides[last] > 1;
  const int64_t width = std::min(columns, transposes && rows >= 16 ? kTransposedColumns : kPiece);
  const int64_t height = std::min(rows, mil::round_up(kPiece / width, transposes ? 16 : 1));
  Ints counts = sizes_;
  counts[last - 1] = mil::ceil_div(rows, height);
  counts[last] = mil::ceil_div(columns, width);
  const int64_t cost = height * width * (transposes ? 3 : 1) + 64;
  threads.for_ranges(mil::product(counts), cost, [&](int64_t begin, int64_t end) {
    Odometer piece(counts, begin);
    for (int64_t i = begin; i < end; ++i, piece.advance()) {
      Ints at = piece.index();
      at[last - 1] *= height;
      at[last] *= width;
      copy(at, std::min(height, rows - at[last - 1]), std::min(width, columns - at[last]));
    }
  });
}

}  // namespace coreml_ep::cpu
