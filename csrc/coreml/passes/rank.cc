// Limits tensors to rank 5 by merging axes. A tensor of higher rank lives on in whatever shape its producer
// left it, with its elements in order, and each consumer reshapes it to the view that it needs.
#include "coreml/passes.h"
#include "mil/ops/convolution.h"
#include "mil/ops/linear.h"
#include "mil/ops/reduction.h"
#include "mil/ops/tensor.h"

namespace coreml_ep::coreml {
namespace {

bool is_too_high(Value x) { return x && x.rank() > kMaxRank; }

Value flat(Value x) { return x ? mil::reshape(x, {x.count()}) : x; }

// Applies `step` to the [outer, size, inner] view around each axis in turn, except those that it skips.
template <class Skip, class Step>
Value axis_by_axis(Value x, Shape shape, Skip skip, Step step) {
  for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
    if (skip(axis)) continue;
    x = step(around_axis(x, shape, axis), axis);
    shape[axis] = x.dim(1);
  }
  return x;
}

// Merges adjacent axes that every operand either has or broadcasts. While more than `rank` remain, the
// operands are tiled along the first two, which then merge. Each operand keeps its last `kept` axes.
Values merge_broadcast(const Op& op, Values in, int64_t kept) {
  const Shape& result = op.output().shape();
  const int64_t axes = std::ssize(result) - kept;
  std::vector<Shape> shapes(in.size());
  const auto is_broadcast = [&](size_t i, int64_t axis) {
    axis += op[i].rank() - std::ssize(result);
    return axis < 0 || op[i].dim(axis) == 1;
  };
  for (int64_t axis = 0; axis < axes; ++axis) {
    if (result[axis] == 1) continue;
    bool merges = !shapes[0].empty();
    for (size_t i = 0; merges && i < in.size(); ++i)
      merges = is_broadcast(i, axis) == (shapes[i].back() == 1);
    for (size_t i = 0; i < in.size(); ++i) {
      if (!merges) shapes[i].push_back(1);
      if (!is_broadcast(i, axis)) shapes[i].back() *= result[axis];
    }
  }
  while (std::ssize(shapes[0]) + kept > kMaxRank) {
    int64_t first = 1, second = 1;
    for (const Shape& shape : shapes) {
      first = std::max(first, shape[0]);
      second = std::max(second, shape[1]);
    }
    for (size_t i = 0; i < in.size(); ++i) {
      Shape& shape = shapes[i];
      if (const int64_t lead = shape[0] * shape[1]; lead > 1) {
        const Value x = mil::reshape(in[i], {shape[0], shape[1], in[i].count() / lead});
        in[i] = mil::tile(x, {first / shape[0], second / shape[1], 1});
        shape[1] = first * second;
      }
      shape.erase(0);
    }
  }
  for (size_t i = 0; i < in.size(); ++i) {
    shapes[i].append(op[i].shape().from(op[i].rank() - kept));
    in[i] = mil::reshape(in[i], shapes[i]);
  }
  return in;
}

// Drops unit axes, and merges those that stay neighbours.
void merge_transposed(Shape& shape, Ints& perm) {
  for (int64_t i = std::ssize(perm) - 1; i >= 0;) {
    const int64_t axis = perm[i];
    const bool follows = i > 0 && perm[i - 1] == axis - 1;
    if (!follows && shape[axis] != 1) {
      --i;
      continue;
    }
    if (follows) shape[axis - 1] *= shape[axis];
    shape.erase(axis);
    perm.erase(i);
    for (int64_t& other : perm) other -= other > axis;
    i = std::ssize(perm) - 1;
  }
}

// While too many axes remain, the one that should follow axis 0, or lead, moves there and merges with it.
Value limit_transpose(Value x, Shape shape, Ints perm) {
  for (merge_transposed(shape, perm); shape.size() > kMaxRank; merge_transposed(shape, perm)) {
    const int64_t place = perm[0] == 0 ? 1 : 0, axis = perm[place];
    const int64_t before = place == 1 ? shape[0] : 1;
    const auto [outer, size, inner] = mil::split_at(shape, axis);
    x = mil::transpose(mil::reshape(x, {before, outer / before, size, inner}), {0, 2, 1, 3});
    shape.erase(axis);
    shape.insert(place, size);
    for (int64_t& other : perm) other += other >= place && other < axis;
    perm[place] = place;
  }
  return mil::transpose(mil::reshape(x, shape), perm);
}

Value limit_reduction(const Op& op, Value x) {
  Shape shape = op[0].shape();
  const Ints axes = op.ints("axes");
  for (const int64_t axis : axes) {
    if (axes.contains(axis + 1)) {
      shape[axis + 1] *= shape[axis];
    } else {
      x = static_cast<const mil::Reduce&>(*op.def)(around_axis(x, shape, axis), {1}, /*keep_dims=*/true);
    }
    shape[axis] = 1;
  }
  return x;
}

Value limit_movement(const Op& op, Value x) {
  const Shape &from = op[0].shape(), &to = op.output().shape();
  const auto keeps_size = [&](int64_t axis) { return from[axis] == to[axis]; };
  if (op.is(mil::transpose)) return limit_transpose(x, from, op.ints("perm"));
  if (op.is(mil::slice_by_index)) {
    return axis_by_axis(x, from, keeps_size, [&](Value view, int64_t axis) {
      return mil::slice(view, 1, op.ints("begin")[axis], op.ints("end")[axis], op.ints("stride")[axis]);
    });
  }
  if (op.is(mil::tile)) {
    return axis_by_axis(x, from, keeps_size, [&](Value view, int64_t axis) {
      return mil::tile(view, {1, to[axis] / from[axis], 1});
    });
  }
  if (op.is(mil::reverse)) {
    return axis_by_axis(
        x, from, [&](int64_t axis) { return !op.ints("axes").contains(axis); },
        [](Value view, int64_t) { return mil::reverse(view, {1}); });
  }
  return x;  // reshape and identity
}

// x with all but its last `kept` axes merged into one.
Value merge_leading(Value x, const Shape& shape, int64_t kept) {
  Shape merged = shape.from(shape.size() - kept);
  merged.insert(0, x.count() / mil::product(merged));
  return mil::reshape(x, merged);
}

// For an op that works along one axis. Operands of the first one's rank are laid out like it.
Values limit_on_axis(const Op& op, Values in) {
  const int64_t axis = op.integer("axis");
  for (size_t i = 0; i < in.size(); ++i) {
    if (i == 1 && is_any(op, mil::gather, mil::scatter)) {
      in[i] = flat(in[i]);
    } else if (in[i] && op[i].rank() == op[0].rank()) {
      in[i] = around_axis(in[i], op[i].shape(), axis);
    }
  }
  return emit_on_axis(op, in, 1);
}

Values limit(const Op& op, Operands operands) {
  Values in = operands;
  if (op.is(mil::matmul)) return mil::emit_like(op, merge_broadcast(op, in, 2));
  if (is_reduction(op)) return {limit_reduction(op, in[0])};
  if (std::ranges::count(op.def->params, "axis") > 0) return limit_on_axis(op, in);
  if (moves_data(op)) return {limit_movement(op, in[0])};
  if (mil::is_elementwise(op)) return mil::emit_like(op, merge_broadcast(op, in, 0));
  if (op.is(mil::layer_norm)) {
    const int64_t size = mil::product(op[0].shape().from(op.ints("axes")[0]));
    const Value rows = mil::reshape(in[0], {in[0].count() / size, size});
    return {mil::layer_norm(rows, flat(in[1]), flat(in[2]), {1}, op.param("epsilon").real)};
  }
  if (op.is(mil::upsample_nearest_neighbor)) {
    in[0] = merge_leading(in[0], op[0].shape(), 2);
    return mil::emit_like(op, in);
  }
  mil::fail("Core ML has no ", op.def->name, " of rank above ", kMaxRank, ".");
}

}  // namespace

Program limit_rank(const Program& program, mil::Context& context) {
  return mil::rewrite(program, context, {[](const Op& op, Operands in) -> Values {
                        if (std::ranges::none_of(op.inputs, is_too_high) && !is_too_high(op.output()))
                          return {};
                        Values out = limit(op, in);
                        for (size_t i = 0; i < out.size(); ++i) {
                          if (!is_too_high(op.output(i))) out[i] = mil::reshape(out[i], op.output(i).shape());
                        }
                        return out;
                      }});
}

}  // namespace coreml_ep::coreml
