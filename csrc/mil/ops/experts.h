// The feed-forward layers of a mixture of experts (MoE), as one op, so that a back end can skip the experts
// that a row has not chosen.
#pragma once

#include "mil/op_def.h"

namespace coreml_ep::mil {

// The gated ones halve the width: they take gate and linear values in turns, or one after the other.
enum class ExpertActivation : uint8_t { relu, gelu, silu, identity, swiglu_interleaved, swiglu_halves };

namespace detail {
void experts_type(const Op& op, OutputTypes& out);
Values expand_experts(const Op& op);
}  // namespace detail

// y[t, i] = down(activation(up(x[t]))) with the weights of expert chosen[t, i], for x [T, H] and int32 chosen
// [T, k]. Each layer stacks `count` experts' rows: floats [count * N, K] with a bias
// [count * N], or the operands of matmul_blockwise, which must be constants. SwiGLU clamps to `limit`, and
// then gives gate * sigmoid(alpha * gate) * (linear + beta).
inline constexpr Def<Value(Value x, Value chosen, Value up, Value up_scale, Value up_offset, Value up_bias,
                           Value down, Value down_scale, Value down_offset, Value down_bias, int64_t count,
                           int64_t activation, double alpha, double beta, double limit, bool round_x)>
    experts{"experts",
            "x chosen up up_scale? up_offset? up_bias? down down_scale? down_offset? down_bias? "
            "count activation alpha beta limit round_x",
            {Domain::mixed, detail::experts_type, nullptr, detail::expand_experts}};

inline constexpr size_t kFirstExpertWeight = 2;  // among the operands

bool has_constant_weights(const Op& op);
Type expert_share(const Op& op, size_t operand);  // the type of one expert's rows of a stack

// One expert of `op` on all rows of x, which may belong to another program. `share` gives the expert's rows
// of an operand, in x's program; for constant weights the expert's number is enough.
Value apply_expert(const Op& op, const std::function<Value(size_t operand)>& share, Value x);
Value apply_expert(const Op& op, int64_t expert, Value x);

}  // namespace coreml_ep::mil
