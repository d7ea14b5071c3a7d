#include "runtime/signature.h"

#include <cstring>

namespace coreml_ep::runtime {

std::vector<double> Signature::sizes() const {
  std::vector<double> sizes;
  mil::Builder b(*importer.context());
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto& [type, data] = inputs[i];
    sizes.insert(sizes.end(), type.shape.begin(), type.shape.end());
    if (importer.needs_value(i)) std::ranges::copy(b.constant(type, data).reals(), std::back_inserter(sizes));
  }
  return sizes;
}

std::vector<SizeLabel> Signature::labels() const {
  std::vector<SizeLabel> labels;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const mil::Type& type = inputs[i].type;
    const std::vector<std::string>& names = importer.graph().values[importer.graph().inputs[i]].size_names;
    for (size_t axis = 0; axis < type.shape.size(); ++axis)
      labels.push_back({i, axis, axis < names.size() ? names[axis] : ""});
    if (importer.needs_value(i)) labels.insert(labels.end(), type.count(), {i, std::nullopt, ""});
  }
  return labels;
}

mil::Program Signature::build(std::span<const double> other_sizes) const {
  const std::vector<double> own = sizes();
  if (other_sizes.size() != own.size())
    mil::fail("expected ", own.size(), " sizes, not ", other_sizes.size());
  std::vector<Tensor> resized(inputs.begin(), inputs.end());
  std::vector<std::vector<std::byte>> elements(inputs.size());
  mil::Builder b(*importer.context());
  size_t next = 0;
  for (size_t i = 0; i < resized.size(); ++i) {
    auto& [type, data] = resized[i];
    for (int64_t& size : type.shape) size = static_cast<int64_t>(other_sizes[next++]);
    if (!importer.needs_value(i) || type.count() == 0) continue;
    if (type != inputs[i].type) mil::fail("an input that decides a shape cannot be padded");
    const auto* first = static_cast<const std::byte*>(data);
    elements[i].assign(first, first + type.bytes());
    const size_t width = mil::size_of(type.dtype);
    for (int64_t j = 0; j < type.count(); ++j, ++next) {
      if (other_sizes[next] == own[next]) continue;  // an int64 may not survive the way through a double
      std::memcpy(&elements[i][j * width], b.scalar(type.dtype, other_sizes[next]).constant()->small_data(),
                  width);
    }
    data = elements[i].data();
  }
  return importer.build(resized);
}

}  // namespace coreml_ep::runtime
