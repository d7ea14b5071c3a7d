#include "cpu/kernels/elementwise.h"

#include "cpu/kernels/bytes.h"
#include "cpu/kernels/trigonometry.h"
#include "mil/types.h"

namespace coreml_ep::cpu {
namespace {

template <class F>
HWY_NOINLINE HWY_FLATTEN void map(const float* x, float* out, int64_t count, const F f) {
  for_vectors(count, [&](int64_t i, int64_t n) { store(f(load(x + i, n)), out + i, n); });
}

// For a long function that also takes a Bundle.
template <class F>
HWY_NOINLINE HWY_FLATTEN void map_bundles(const float* x, float* out, int64_t count, const F f) {
  constexpr int64_t kStep = Bundle::kSize * kLanes;
  for (; count >= kStep; count -= kStep, x += kStep, out += kStep) store(f(load_bundle(x)), out);
  for_vectors(count, [&](int64_t i, int64_t n) { store(f(load(x + i, n)), out + i, n); });
}

void activate(const Activation& activation, const float* x, float* out, int64_t count) {
  using Kind = Activation::Kind;
  const float alpha = activation.alpha, beta = activation.beta;
  const auto apply = [&](auto f) { map(x, out, count, f); };
  switch (activation.kind) {
    case Kind::none:
      return x == out ? void() : apply([](Vec v) { return v; });
    case Kind::relu:
      return apply([](Vec v) { return at_least(v, splat(0)); });
    case Kind::clip:
      return apply([=](Vec v) { return clamp(v, alpha, beta); });
    case Kind::leaky_relu:
      return apply([=](Vec v) { return hn::IfThenElse(v < splat(0), v * splat(alpha), v); });
    case Kind::elu:
      return apply([=](Vec v) { return hn::IfThenElse(v < splat(0), expm1(v) * splat(alpha), v); });
    case Kind::sigmoid:
      return map_bundles(x, out, count, [](const auto& v) { return sigmoid(v); });
    case Kind::sigmoid_hard:
      return apply([=](Vec v) { return clamp(polynomial(v, beta, alpha), 0, 1); });
    case Kind::hard_swish:
      return apply([](Vec v) { return v * clamp(polynomial(v, 0.5F, 1.0F / 6), 0, 1); });
    case Kind::silu:
      return map_bundles(x, out, count, [](const auto& v) { return silu(v); });
    case Kind::gelu:
      return map_bundles(x, out, count, [](const auto& v) { return gelu(v); });
    case Kind::gelu_tanh:
      return map_bundles(x, out, count, [](const auto& v) { return gelu_tanh(v); });
    case Kind::tanh:
      return map_bundles(x, out, count, [](const auto& v) { return tanh(v); });
    case Kind::softplus:
      return apply([](Vec v) { return softplus(v); });
    case Kind::abs:
      return apply([](Vec v) { return hn::Abs(v); });
    case Kind::sign:
      return apply(
          [](Vec v) { return hn::IfThenElse(hn::Abs(v) > splat(0), hn::CopySignToAbs(splat(1), v), v); });
    case Kind::ceil:
      return apply([](Vec v) { return hn::Ceil(v); });
    case Kind::floor:
      return apply([](Vec v) { return hn::Floor(v); });
    case Kind::round:
      return apply([](Vec v) { return hn::Round(v); });
    case Kind::sqrt:
      return apply([](Vec v) { return hn::Sqrt(v); });
    case Kind::rsqrt:
      return apply([](Vec v) { return splat(1) / hn::Sqrt(v); });
    case Kind::exp:
      return map_bundles(x, out, count, [](const auto& v) { return exp(v); });
    case Kind::log:
      return apply([](Vec v) { return log(v); });
    case Kind::erf:
      return map_bundles(x, out, count, [](const auto& v) { return erf(v); });
    case Kind::sin:
      return apply([](Vec v) { return any_sine<false>(v); });
    case Kind::cos:
      return apply([](Vec v) { return any_sine<true>(v); });
    case Kind::atan:
      return apply([](Vec v) { return atan(v); });
    case Kind::tan:
      return apply([](Vec v) { return tan(v); });
    case Kind::asin:
      return apply([](Vec v) { return arcsine<false>(v); });
    case Kind::acos:
      return apply([](Vec v) { return arcsine<true>(v); });
    case Kind::sinh:
      return apply([](Vec v) { return hyperbolic_sine<false>(v); });
    case Kind::cosh:
      return apply([](Vec v) { return hyperbolic_sine<true>(v); });
    case Kind::atanh:
      return apply([](Vec v) { return atanh(v); });
  }
}

template <class F>
HWY_INLINE void zip(const float* x, int64_t x_step, const float* y, int64_t y_step, float* out, int64_t count,
                    const F f) {
  const Vec first = splat(*x), second = splat(*y);
  if (x_step && y_step) {
    for_vectors(count, [&](int64_t i, int64_t n) { store(f(load(x + i, n), load(y + i, n)), out + i, n); });
  } else if (x_step) {
    for_vectors(count, [&](int64_t i, int64_t n) { store(f(load(x + i, n), second), out + i, n); });
  } else {
    for_vectors(count,
                [&](int64_t i, int64_t n) { store(f(first, y_step ? load(y + i, n) : second), out + i, n); });
  }
}

HWY_FLATTEN void combine(Arithmetic op, const float* x, int64_t x_step, const float* y, int64_t y_step,
                         float* out, int64_t count) {
  if (count == 0) return;
  const auto apply = [&](auto f) { zip(x, x_step, y, y_step, out, count, f); };
  switch (op) {
    case Arithmetic::add:
      return apply([](Vec a, Vec b) { return a + b; });
    case Arithmetic::sub:
      return apply([](Vec a, Vec b) { return a - b; });
    case Arithmetic::mul:
      return apply([](Vec a, Vec b) { return a * b; });
    case Arithmetic::div:
      return apply([](Vec a, Vec b) { return a / b; });
    case Arithmetic::maximum:
      return apply([](Vec a, Vec b) { return maximum(a, b); });
    case Arithmetic::minimum:
      return apply([](Vec a, Vec b) { return minimum(a, b); });
  }
}

HWY_FLATTEN void multiply_then_add(const float* const* operands, const int64_t* steps, float* out,
                                   int64_t count) {
  const float *x = operands[0], *y = operands[1], *z = operands[2];
  const Vec first = splat(*x), second = splat(*y), third = splat(*z);
  const auto run = [&](bool x_moves, bool y_moves, bool z_moves) {
    for_vectors(count, [&](int64_t i, int64_t n) {
      // Adding -0 changes no product, and keeps the compiler from fusing it with the sum.
      const Vec product =
          hn::MulAdd(x_moves ? load(x + i, n) : first, y_moves ? load(y + i, n) : second, splat(-0.0F));
      store(product + (z_moves ? load(z + i, n) : third), out + i, n);
    });
  };
  if (steps[0] && !steps[1] && !steps[2]) return run(true, false, false);
  if (steps[0] && steps[1] && steps[2]) return run(true, true, true);
  run(steps[0], steps[1], steps[2]);
}

void choose(const uint8_t* condition, const float* yes, const float* no, const int64_t* steps, float* out,
            int64_t count) {
  const bool each_condition = steps[0] != 0, each_yes = steps[1] != 0, each_no = steps[2] != 0;
  const Words one_condition = hn::Set(kWords, *condition);
  const Vec one_yes = hn::BroadcastLane<0>(load(yes, 1)), one_no = hn::BroadcastLane<0>(load(no, 1));
  for_vectors(count, [&](int64_t i, int64_t n) {
    const Words flags = each_condition ? load_bytes<uint8_t>(condition + i, n) : one_condition;
    const auto is_no = hn::RebindMask(kF, flags == hn::Zero(kWords));
    store(hn::IfThenElse(is_no, each_no ? load(no + i, n) : one_no, each_yes ? load(yes + i, n) : one_yes),
          out + i, n);
  });
}

// Highway emulates these where the processor lacks them, but without infinities, so those builds go bit by
// bit.
constexpr bool kConvertsHalves = HWY_ARCH_ARM_A64 || kIsa != Isa::baseline;
constexpr hn::Rebind<hwy::float16_t, Floats> kHalves;
constexpr hn::Rebind<uint16_t, Floats> kHalfBits;

void from_half(const uint16_t* x, float* out, int64_t count) {
  int64_t i = 0;
  for (; kConvertsHalves && i + kLanes <= count; i += kLanes) {
    store(hn::PromoteTo(kF, hn::BitCast(kHalves, hn::LoadU(kHalfBits, x + i))), out + i);
  }
  for (; i < count; ++i) out[i] = mil::half_to_float(x[i]);
}

void to_half(const float* x, uint16_t* out, int64_t count) {
  int64_t i = 0;
  for (; kConvertsHalves && i + kLanes <= count; i += kLanes) {
    hn::StoreU(hn::BitCast(kHalfBits, hn::DemoteTo(kHalves, load(x + i))), kHalfBits, out + i);
  }
  for (; i < count; ++i) out[i] = mil::float_to_half(x[i]);
}

}  // namespace

template <>
const ElementwiseKernels& table_for<ElementwiseKernels, kIsa>() {
  static constexpr ElementwiseKernels kTable{activate, combine,   multiply_then_add,
                                             choose,   from_half, to_half};
  return kTable;
}

}  // namespace coreml_ep::cpu
