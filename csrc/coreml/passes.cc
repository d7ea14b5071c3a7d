#include "coreml/passes.h"

#include "mil/ops/convolution.h"
#include "mil/ops/linear.h"
#include "mil/ops/recurrent.h"
#include "mil/ops/reduction.h"
#include "mil/ops/tensor.h"

namespace coreml_ep::coreml {

bool is_weight(Value value) {
  return value.constant() || (value.producer() && value.producer()->def->name.starts_with("constexpr_"));
}

bool moves_data(const Op& op) {
  return is_any(op, mil::identity, mil::reshape, mil::transpose, mil::slice_by_index, mil::reverse,
                mil::concat, mil::tile, mil::gather, mil::gather_along_axis);
}

bool is_reduction(const Op& op) {
  return is_any(op, mil::reduce_sum, mil::reduce_prod, mil::reduce_max, mil::reduce_min, mil::reduce_mean);
}

// An outer product is only a multiplication.
bool is_heavy(const Op& op) {
  if (op.is(mil::matmul)) return op[0].dim(op.flag("transpose_x") ? -2 : -1) > 1;
  return is_any(op, mil::linear, mil::conv, mil::conv_transpose, mil::lstm);
}

bool applies_mask(const Op& op) { return is_any(op, mil::add, mil::select, mil::minimum, mil::maximum); }

bool is_float_remainder(const Op* op) {
  return is_any(*op, mil::trunc_mod, mil::floor_mod) && mil::is_float(op->output().dtype());
}

bool is_lookup(const Op& op) {
  return is_any(op, mil::gather, mil::gather_along_axis, mil::scatter, mil::scatter_along_axis);
}

Values emit_on_axis(const Op& op, Operands in, int64_t axis) {
  mil::Arguments arguments{op.def, in, std::span<const mil::Param>(op.params)};
  arguments.params[&op.param("axis") - op.params.data()].integer = axis;
  return mil::emit(arguments);
}

Value around_axis(Value x, const Shape& shape, int64_t axis) {
  const auto [outer, size, inner] = mil::split_at(shape, axis);
  return mil::reshape(x, {outer, size, inner});
}

}  // namespace coreml_ep::coreml
