#include "cpu/steps/conv/window.h"

namespace coreml_ep::cpu {

Window::Window(const Op& op, const Shape& in, const Shape& out, const Shape& kernel) {
  const Ints strides = op.ints("strides"), pad = op.ints("pad");
  const bool dilated = std::ranges::count(op.def->params, "dilations") != 0;
  const Ints dilations = dilated ? op.ints("dilations") : Ints(in.size(), 1);
  WindowAxis* const axes[] = {&depth, &height, &width};
  for (size_t i = 0; i < in.size(); ++i) {
    WindowAxis& axis = *axes[3 - in.size() + i];
    axis = {in[i], out[i], kernel[i], strides[i], kernel[i] == 1 ? 1 : dilations[i], pad[2 * i]};
  }
}

}  // namespace coreml_ep::cpu
