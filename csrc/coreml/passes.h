// The passes of legalisation, in the order in which they run, and the words that they share.
// Each makes a new program with the same ports, and keeps what the earlier ones achieved.
#pragma once

#include "coreml/legalise.h"

namespace coreml_ep::coreml {

using mil::DType;
using mil::Ints;
using mil::Op;
using mil::Program;
using mil::Shape;
using mil::Value;
using mil::Values;
using Operands = std::span<const Value>;

inline constexpr int64_t kMaxRank = 5;  // of every tensor, intermediates included

// Replaces the ops that MIL lacks. RMS norm stays, since its form depends on its precision.
Program expand_composites(const Program& program, mil::Context& context);
// Computes in fp16 wherever that is safe.
Program lower_precision(const Program& program, mil::Context& context);
// Narrows int64 and wraps and clamps indices. With `guarded` it may add the guard as a last output.
Program narrow_integers(const Program& program, mil::Context& context, bool guarded);
// Writes around what single ops refuse or get wrong.
Program rewrite_forms(const Program& program, mil::Context& context, Opset opset);
Program lower_rank(const Program& program, mil::Context& context);
// Widens the operands of ops that refuse bools or small integers.
Program widen_types(const Program& program, mil::Context& context);

Value legal_convolution(const Op& op, Operands in);  // conv or conv_transpose; part of rewrite_forms

template <class... Defs>
bool is_any(const Op& op, const Defs&... defs) {
  return (op.is(defs) || ...);
}

// A constant, or a compressed one: what MIL accepts for a parameter that is declared const.
bool is_weight(Value value);
bool moves_data(const Op& op);  // its results are elements of its operands
bool is_reduction(const Op& op);
bool is_lookup(const Op& op);  // a gather or scatter, whose second operand holds indices

// `op` with other operands and another value for its parameter "axis".
Values emit_on_axis(const Op& op, Operands in, int64_t axis);
// x, whose elements have `shape`, as [outer, size, inner] around `axis`.
Value around_axis(Value x, const Shape& shape, int64_t axis);

}  // namespace coreml_ep::coreml
