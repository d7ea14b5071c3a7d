// Operators that cut, join, repeat and reorder tensors in ways that are known when the program is built.
#include "mil/ops/tensor.h"
#include "onnx/choice.h"
#include "onnx/vocabulary.h"

namespace coreml_ep::onnx {
namespace {

Emitter transpose(Node& node) {
  const Ints perm = node.ints("perm");
  return [=](Builder&, Inputs in) {
    if (!perm.empty()) return mil::transpose(in[0], perm);
    Ints reversed = mil::iota(0, in[0].rank());
    std::reverse(reversed.begin(), reversed.end());
    return mil::transpose(in[0], reversed);
  };
}

// As in ONNX Runtime, the other sizes of an empty input do not matter. They do where it has a size along
// the axis and the result has elements, which would be left undefined.
Emitter concat(Node& node) {
  const int64_t given_axis = node.require<int64_t>("axis");
  return [=](Builder&, Inputs in) {
    const auto filled = std::ranges::find_if(in.values, [](Value part) { return part && part.count() > 0; });
    const Value model = filled == in.values.end() ? in[0] : *filled;
    const int64_t axis = mil::wrap_axis(given_axis, model.rank());
    Values parts;
    Shape shape = model.shape();
    shape[axis] = 0;
    for (const Value part : in.values) {
      if (!part || (part.count() == 0 && (part.rank() <= axis || part.dim(axis) == 0))) continue;
      parts.push_back(part);
      if (part.rank() > axis) shape[axis] += part.dim(axis);
    }
    if (mil::product(shape) == 0) return mil::reshape(model, shape);
    if (model.count() == 0) fail("its inputs are all empty, and cannot fill ", shape);
    return mil::concat(parts, axis);
  };
}

// The elements that a slice takes from one axis, in rising order.
struct Span {
  int64_t begin, end, stride;
};

Span clamp_slice(int64_t size, int64_t start, int64_t end, int64_t step) {
  if (step == 0) fail("the step of a slice cannot be 0");
  if (size == 0) return {0, 0, 1};
  // ONNX Runtime reads the largest integer as "to the end" in either direction.
  if (step < 0 && (end == INT32_MAX || end == INT64_MAX)) end = INT64_MIN;
  if (start < 0) start += size;
  if (end < 0) end += size;
  step = std::clamp(step, -size, size);
  if (step > 0) {
    start = std::clamp<int64_t>(start, 0, size);
    return {start, std::clamp(end, start, size), step};
  }
  start = std::clamp<int64_t>(start, 0, size - 1);
  end = std::clamp<int64_t>(end, -1, start);
  if (end == start) return {0, 0, 1};
  return {start + (start - end - 1) / -step * step, start + 1, -step};
}

Emitter slice(Node& node) {
  const IntsArgument given_starts(node, "starts", 1), given_ends(node, "ends", 2),
      given_axes(node, "axes", 3);
  node.needs_value(4);
  return [=](Builder&, Inputs in) {
    const Value x = in[0];
    const Ints starts = given_starts(in), ends = given_ends(in);
    const Ints steps = in[4] ? in[4].ints() : Ints(starts.size(), 1);
    const Ints listed = given_axes(in);
    const Ints axes = distinct_axes(listed.empty() ? mil::iota(0, std::ssize(starts)) : listed, x.rank());
    if (ends.size() != starts.size() || axes.size() != starts.size() || steps.size() != starts.size()) {
      fail("starts ", starts, ", ends ", ends, ", axes ", axes, " and steps ", steps, " differ in length");
    }
    Ints begin(x.rank(), 0), end = x.shape(), stride(x.rank(), 1), backwards;
    for (size_t i = 0; i < axes.size(); ++i) {
      const int64_t axis = axes[i];
      const Span span = clamp_slice(x.shape()[axis], starts[i], ends[i], steps[i]);
      begin[axis] = span.begin;
      end[axis] = span.end;
      stride[axis] = span.stride;
      if (steps[i] < 0) backwards.push_back(axis);
    }
    const Value part = mil::slice_by_index(x, begin, end, stride);
    return backwards.empty() ? part : mil::reverse(part, backwards);
  };
}

// With `uneven`, the last part may be smaller.
Ints equal_parts(int64_t size, int64_t count, bool uneven) {
  const int64_t part = mil::ceil_div(size, count), last = size - part * (count - 1);
  if (uneven ? last < 0 : last != part)
    fail("cannot split a size of ", size, " into ", count, " equal parts");
  Ints sizes(count, part);
  sizes.back() = last;
  return sizes;
}

Emitter split(Node& node) {
  const IntsArgument given_sizes(node, "split", 1);
  const int64_t axis = node.integer("axis", 0), count = static_cast<int64_t>(node.output_count());
  const auto announced = node.find<int64_t>("num_outputs");
  if (announced && *announced != count) node.refuse("num_outputs is ", *announced, " but it has ", count);
  return [=](Builder&, Inputs in) {
    const int64_t total = in[0].dim(axis);
    Ints sizes = given_sizes(in);
    if (sizes.empty()) sizes = equal_parts(total, count, announced.has_value());
    Outputs parts;
    int64_t begin = 0;
    for (const int64_t size : sizes) {
      if (size < 0 || size > total - begin) break;
      parts.push_back(mil::slice(in[0], axis, begin, begin + size));
      begin += size;
    }
    if (begin != total || parts.size() != sizes.size() || std::ssize(parts) != count) {
      fail("cannot split a size of ", total, " into ", count, " parts of sizes ", sizes);
    }
    return parts;
  };
}

Emitter tile(Node& node) {
  if (node.opset() < 6) node.refuse("its version before opset 6 is not supported");
  node.needs_value(1);
  return [](Builder&, Inputs in) { return mil::tile(in[0], in[1].ints()); };
}

struct Blocks {
  explicit Blocks(Node& node)
      : size(node.require<int64_t>("blocksize")), channels_first(choice<bool>(node, "mode", {"DCR", "CRD"})) {
    if (size < 1 || size > INT32_MAX) node.refuse("its block size is ", size);
  }

  // Takes the deep tensor, split as [N, C, b, b, H, W] or [N, b, b, C, H, W], to [N, C, H, b, W, b].
  Ints to_space() const { return channels_first ? Ints{0, 1, 4, 2, 5, 3} : Ints{0, 3, 4, 1, 5, 2}; }

  int64_t size;
  bool channels_first;
};

Emitter depth_to_space(Node& node) {
  return [blocks = Blocks(node)](Builder&, Inputs in) {
    const Shape& s = in[0].shape();
    const int64_t size = blocks.size;
    if (s.size() != 4 || s[1] % (size * size) != 0) {
      fail("cannot make blocks of ", size, " by ", size, " from the channels of ", s);
    }
    const Shape space{s[0], s[1] / (size * size), s[2], size, s[3], size};
    const Value depth = mil::reshape(in[0], mil::permute(space, mil::inverse_of(blocks.to_space())));
    return mil::reshape(mil::transpose(depth, blocks.to_space()), {s[0], space[1], s[2] * size, s[3] * size});
  };
}

Emitter space_to_depth(Node& node) {
  return [blocks = Blocks(node)](Builder&, Inputs in) {
    const Shape& s = in[0].shape();
    const int64_t size = blocks.size;
    if (s.size() != 4 || s[2] % size != 0 || s[3] % size != 0) {
      fail("cannot cut ", s, " into blocks of ", size, " by ", size);
    }
    const Value space = mil::reshape(in[0], {s[0], s[1], s[2] / size, size, s[3] / size, size});
    return mil::reshape(mil::transpose(space, mil::inverse_of(blocks.to_space())),
                        {s[0], mil::product(Ints{s[1], size, size}), s[2] / size, s[3] / size});
  };
}

const Operators kOperators{
    {"Concat", concat},       {"DepthToSpace", depth_to_space},
    {"Slice", slice},         {"SpaceToDepth", space_to_depth},
    {"Split", split},         {"Tile", tile},
    {"Transpose", transpose},
};

}  // namespace
}  // namespace coreml_ep::onnx
