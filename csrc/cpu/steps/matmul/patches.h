// Where the rows of a low-precision product lie in a channels-last tensor. A convolution's row is the patch
// under its window, and a matrix product is the case without spatial axes.
#pragma once

#include <cstring>

#include "cpu/ops/window.h"

namespace coreml_ep::cpu {

class Patches {
 public:
  // `x` is [batch, spatial..., channels].
  // Offsets count bytes of the padded copy, whose elements have `element_size`.
  Patches(const Window& window, const Shape& x, int64_t element_size);

  int64_t rows() const { return batch_ * window_.out_count(); }
  int64_t taps() const { return window_.taps(); }
  int64_t channels() const { return channels_; }
  bool is_padded() const { return padded_[0] * padded_[1] * padded_[2] != window_.in_count(); }
  size_t padded_bytes() const { return batch_ * padded_[0] * padded_[1] * padded_[2] * pixel_; }
  int64_t adjacent_taps() const { return window_.width.dilation == 1 ? window_.width.kernel : 1; }

  std::vector<int64_t> tap_offsets(int64_t every) const;  // of the first of each `every` taps
  void row_offsets(int64_t first, int64_t count, int64_t* out) const;

  // Makes the padded copy. convert(first, count, to) copies a run of elements, and `fill` is the padding.
  template <class Convert>
  void pad(std::byte* out, int fill, const Threads& threads, const Convert& convert) const {
    if (!is_padded()) {
      return threads.for_ranges(batch_ * window_.in_count(), pixel_ / 2, [&](int64_t begin, int64_t end) {
        convert(begin * channels_, (end - begin) * channels_, out + begin * pixel_);
      });
    }
    const WindowAxis& width = window_.width;
    const int64_t line = padded_[2] * pixel_, before = width.pad * pixel_, after = before + width.in * pixel_;
    threads.for_ranges(batch_ * padded_[0] * padded_[1], line / 2, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        std::byte* to = out + i * line;
        const int64_t source = source_line(i);
        std::memset(to, fill, source < 0 ? line : before);
        if (source < 0) continue;
        convert(source * width.in * channels_, width.in * channels_, to + before);
        std::memset(to + after, fill, line - after);
      }
    });
  }

 private:
  int64_t source_line(int64_t padded_line) const;  // -1 for padding

  Window window_;
  int64_t batch_, channels_, pixel_;
  std::array<int64_t, 3> padded_{1, 1, 1};
};

}  // namespace coreml_ep::cpu
