#include "cpu/steps/matmul/patches.h"

namespace coreml_ep::cpu {

Patches::Patches(const Window& window, const Shape& x, int64_t element_size)
    : window_(window),
      batch_(mil::product(x) / x.back() / window_.in_count()),
      channels_(x.back()),
      pixel_(channels_ * element_size) {
  size_t i = 0;
  for (const WindowAxis& axis : {window_.depth, window_.height, window_.width})
    padded_[i++] = std::max(axis.pad + axis.in, (axis.out - 1) * axis.stride + axis.extent());
}

std::vector<int64_t> Patches::tap_offsets(int64_t every) const {
  const auto& [depth, height, width, rank] = window_;
  std::vector<int64_t> offsets;
  for (int64_t tap = 0; tap < taps(); tap += every) {
    const int64_t x = tap % width.kernel, y = tap / width.kernel % height.kernel,
                  z = tap / width.kernel / height.kernel;
    const int64_t line = z * depth.dilation * padded_[1] + y * height.dilation;
    offsets.push_back((line * padded_[2] + x * width.dilation) * pixel_);
  }
  return offsets;
}

void Patches::row_offsets(int64_t first, int64_t count, int64_t* out) const {
  const auto& [depth, height, width, rank] = window_;
  if (padded_[0] * padded_[1] * padded_[2] == 1) {
    for (int64_t i = 0; i < count; ++i) out[i] = (first + i) * pixel_;
    return;
  }
  for (int64_t line = first / width.out, x = first % width.out; count > 0; ++line, x = 0) {
    const int64_t y = line % height.out, z = line / height.out % depth.out, n = line / window_.out_lines();
    const int64_t start = ((n * padded_[0] + z * depth.stride) * padded_[1] + y * height.stride) * padded_[2];
    for (; x < width.out && count > 0; ++x, --count) *out++ = (start + x * width.stride) * pixel_;
  }
}

int64_t Patches::source_line(int64_t padded_line) const {
  const auto& [depth, height, width, rank] = window_;
  const int64_t y = padded_line % padded_[1] - height.pad, plane = padded_line / padded_[1];
  const int64_t z = plane % padded_[0] - depth.pad;
  if (y < 0 || y >= height.in || z < 0 || z >= depth.in) return -1;
  return (plane / padded_[0] * depth.in + z) * height.in + y;
}

}  // namespace coreml_ep::cpu
