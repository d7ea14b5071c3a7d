// The 32-bit MurmurHash3 of numbers. Only the CPU back end runs it.
#pragma once

#include "mil/ops/representation.h"

namespace coreml_ep::mil {

namespace detail {
void murmur_hash_type(const Op& op, OutputTypes& out);
}  // namespace detail

// Hashes the 4 or 8 bytes of each element, with the low 32 bits of `seed`. `dtype` is int32 or uint32.
inline constexpr Def<Value(Value x, int64_t seed, DType dtype)> murmur_hash{
    "murmur_hash", "x seed dtype", {Domain::any, detail::murmur_hash_type, nullptr, refuse_on_core_ml}};

}  // namespace coreml_ep::mil
