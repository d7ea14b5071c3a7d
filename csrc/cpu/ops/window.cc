#include "cpu/ops/window.h"

#include "mil/ops/convolution.h"

namespace coreml_ep::cpu {

Sliding sliding_of(const Op& op) {
  const Ints strides = op.ints("strides");
  const bool dilated = std::ranges::count(op.def->params, "dilations") != 0;
  return {strides, op.ints("pad"), dilated ? op.ints("dilations") : Ints(strides.size(), 1)};
}

Window::Window(const Sliding& sliding, const Shape& in, const Shape& out, const Shape& kernel)
    : rank(std::ssize(in)) {
  WindowAxis* const axes[] = {&depth, &height, &width};
  for (int64_t i = 0; i < rank; ++i) {
    const int64_t dilation = kernel[i] == 1 ? 1 : sliding.dilations[i];
    *axes[3 - rank + i] = {in[i], out[i], kernel[i], sliding.strides[i], dilation, sliding.pad[2 * i]};
  }
}

Shape spatial_sizes(Value x) { return x.shape().first(x.rank() - 1).from(1); }

Window window_over(Value x, const Shape& kernel, const Sliding& sliding) {
  const Shape in = spatial_sizes(x);
  return {sliding, in, mil::window_output(in, kernel, sliding.strides, sliding.pad, sliding.dilations),
          kernel};
}

Shape Window::output_shape(Value x, int64_t channels) const {
  Shape shape = x.shape().first(x.rank() - 1 - rank);
  shape.append(Shape{depth.out, height.out, width.out, channels}.from(3 - rank));
  return shape;
}

}  // namespace coreml_ep::cpu
