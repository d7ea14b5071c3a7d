#include "cpu/steps/elementwise/element_loops.h"

#include <cmath>
#include <limits>

#include "cpu/machine/isa.h"
#include "cpu/ops/quantized.h"
#include "cpu/steps/elementwise/activation.h"
#include "cpu/steps/elementwise/wide_loops.h"
#include "cpu/steps/tensor/strided.h"
#include "mil/integer_types.h"
#include "mil/ops/elementwise.h"

namespace coreml_ep::cpu {
namespace {

using Run = decltype(ElementLoop::run);

// A bool as stored. Hosts may pass any nonzero byte for true.
enum class Bool : uint8_t {};
enum class Half : uint16_t {};

template <class T>
const T* data(const Operand& operand) {
  return static_cast<const T*>(operand.data);
}

template <class T, class F>
void map1(const ElementLoop&, const Operand* in, void* out, int64_t count) {
  const T* x = data<T>(in[0]);
  auto* result = static_cast<decltype(F{}(T{}))*>(out);
  for (int64_t i = 0; i < count; ++i) result[i] = F{}(x[i]);
}

template <class T, class F>
void map2(const ElementLoop&, const Operand* in, void* out, int64_t count) {
  const T *x = data<T>(in[0]), *y = data<T>(in[1]);
  auto* result = static_cast<decltype(F{}(T{}, T{}))*>(out);
  for (int64_t i = 0; i < count; ++i) result[i] = F{}(x[i], y[i]);
}

template <class T>
void choose(const ElementLoop&, const Operand* in, void* out, int64_t count) {
  const uint8_t* condition = data<uint8_t>(in[0]);
  const T *a = data<T>(in[1]), *b = data<T>(in[2]);
  for (int64_t i = 0; i < count; ++i) {
    const T yes = a[i], no = b[i];
    static_cast<T*>(out)[i] = condition[i] ? yes : no;
  }
}

void choose_words(const ElementLoop&, const Operand* in, void* out, int64_t count) {
  const int64_t steps[] = {in[0].step, in[1].step, in[2].step};
  kernels<ElementwiseKernels>().choose(data<uint8_t>(in[0]), data<float>(in[1]), data<float>(in[2]), steps,
                                       static_cast<float*>(out), count);
}

template <class To, class From>
To convert(From x) {
  if constexpr (std::is_same_v<From, Half>) {
    return convert<To>(mil::half_to_float(static_cast<uint16_t>(x)));
  } else if constexpr (std::is_same_v<From, Bool>) {
    return convert<To>(int32_t{x != Bool{}});
  } else if constexpr (std::is_same_v<To, Half>) {
    return Half{mil::float_to_half(static_cast<float>(x))};
  } else if constexpr (std::is_same_v<To, Bool>) {
    return static_cast<Bool>(x != 0);
  } else if constexpr (std::is_same_v<From, float> && std::is_integral_v<To>) {
    // Out of range the result is unspecified in ONNX and undefined in C++. This is what x86 gives.
    using Wide = std::conditional_t<sizeof(To) == 8, int64_t, int32_t>;
    constexpr Wide kLowest = std::numeric_limits<Wide>::min();
    return static_cast<To>(std::abs(x) < -static_cast<float>(kLowest) ? static_cast<Wide>(x) : kLowest);
  } else {
    return static_cast<To>(x);
  }
}

template <class To>
struct Convert {
  template <class From>
  To operator()(From x) const {
    return convert<To>(x);
  }
};

template <class Visitor>
Run for_type(DType dtype, const Visitor& visit) {
  if (dtype == DType::fp32) return visit(float{});
  if (dtype == DType::fp16) return visit(Half{});
  return dtype == DType::boolean ? visit(Bool{}) : mil::with_integer_type(dtype, visit);
}

Run cast_loop(DType from, DType to) {
  if (from == DType::fp16 && to == DType::fp32) {
    return [](const ElementLoop&, const Operand* in, void* out, int64_t count) {
      kernels<ElementwiseKernels>().from_half(data<uint16_t>(in[0]), static_cast<float*>(out), count);
    };
  }
  if (from == DType::fp32 && to == DType::fp16) {
    return [](const ElementLoop&, const Operand* in, void* out, int64_t count) {
      kernels<ElementwiseKernels>().to_half(data<float>(in[0]), static_cast<uint16_t*>(out), count);
    };
  }
  return for_type(from, [=]<class From>(From) {
    return for_type(to, []<class To>(To) -> Run { return map1<From, Convert<To>>; });
  });
}

// Signed overflow is undefined, so integer arithmetic goes through uint64_t.
template <class F>
struct Wrapping {
  template <class T>
  T operator()(T x, T y) const {
    if constexpr (std::is_integral_v<T>)
      return static_cast<T>(F{}(static_cast<uint64_t>(x), static_cast<uint64_t>(y)));
    else
      return F{}(x, y);
  }
};

constexpr auto kTruncDiv = []<class T>(T x, T y) -> T {
  if constexpr (std::is_integral_v<T>) {
    if (y == 0) fail("integer division of ", x, " by zero");
    return y == -1 ? Wrapping<std::minus<>>{}(T{0}, x) : x / y;
  } else {
    return std::trunc(x / y);
  }
};

constexpr auto kTruncMod = []<class T>(T x, T y) -> T {
  if constexpr (std::is_integral_v<T>) {
    if (y == 0) fail("integer division of ", x, " by zero");
    return y == -1 ? 0 : x % y;
  } else {
    return std::fmod(x, y);
  }
};

constexpr auto kFloorMod = []<class T>(T x, T y) -> T {
  const T rest = kTruncMod(x, y);
  return rest != 0 && (rest < 0) != (y < 0) ? rest + y : rest;
};

constexpr auto kFloorDiv = []<class T>(T x, T y) -> T {
  if constexpr (std::is_integral_v<T>)
    return kTruncDiv(x, y) - (kTruncMod(x, y) != 0 && (x < 0) != (y < 0));
  else
    return std::floor(x / y);
};

constexpr auto kPow = []<class T>(T x, T y) -> T {
  if constexpr (std::is_integral_v<T>) {
    if (y < 0 && x != 1 && x != -1) return 0;
    uint64_t result = 1, base = x;
    for (auto exponent = static_cast<uint64_t>(y); exponent != 0; exponent /= 2, base *= base) {
      if (exponent % 2) result *= base;
    }
    return static_cast<T>(result);
  } else {
    return std::pow(x, y);
  }
};

template <class F>
Run binary(DType dtype, F) {
  return dtype == DType::fp32 ? map2<float, F> : dtype == DType::int32 ? map2<int32_t, F> : map2<int64_t, F>;
}

template <class F>
Run on_integers(DType dtype, F) {
  return dtype == DType::int32 ? map1<int32_t, F> : map1<int64_t, F>;
}

template <class F>
Run on_bools(F) {
  return map2<uint8_t, F>;
}

Run scalar_loop(const Op& op) {
  const DType dtype = op[0].dtype();
  if (op.is(mil::cast)) return cast_loop(dtype, op.output().dtype());
  if (op.is(mil::add)) return binary(dtype, Wrapping<std::plus<>>{});
  if (op.is(mil::sub)) return binary(dtype, Wrapping<std::minus<>>{});
  if (op.is(mil::mul)) return binary(dtype, Wrapping<std::multiplies<>>{});
  if (op.is(mil::maximum)) return binary(dtype, [](auto x, auto y) { return x > y ? x : y; });
  if (op.is(mil::minimum)) return binary(dtype, [](auto x, auto y) { return x < y ? x : y; });
  if (op.is(mil::trunc_div)) return binary(dtype, kTruncDiv);
  if (op.is(mil::trunc_mod)) return binary(dtype, kTruncMod);
  if (op.is(mil::floor_div)) return binary(dtype, kFloorDiv);
  if (op.is(mil::floor_mod)) return binary(dtype, kFloorMod);
  if (op.is(mil::pow)) return binary(dtype, kPow);
  if (op.is(mil::equal)) return binary(dtype, std::equal_to<>{});
  if (op.is(mil::not_equal)) return binary(dtype, std::not_equal_to<>{});
  if (op.is(mil::less)) return binary(dtype, std::less<>{});
  if (op.is(mil::less_equal)) return binary(dtype, std::less_equal<>{});
  if (op.is(mil::greater)) return binary(dtype, std::greater<>{});
  if (op.is(mil::greater_equal)) return binary(dtype, std::greater_equal<>{});
  if (op.is(mil::logical_and)) return on_bools([](uint8_t x, uint8_t y) { return (x != 0) && (y != 0); });
  if (op.is(mil::logical_or)) return on_bools([](uint8_t x, uint8_t y) { return (x | y) != 0; });
  if (op.is(mil::logical_xor)) return on_bools([](uint8_t x, uint8_t y) { return (x != 0) != (y != 0); });
  if (op.is(mil::logical_not)) return map1<uint8_t, std::logical_not<>>;
  if (op.is(mil::abs))
    return on_integers(dtype, []<class T>(T x) { return x < 0 ? Wrapping<std::minus<>>{}(T{0}, x) : x; });
  if (op.is(mil::sign)) return on_integers(dtype, []<class T>(T x) -> T { return (x > 0) - (x < 0); });
  if (!op.is(mil::select)) fail("the CPU back end has no loop for ", op.def->name);
  return with_word_type(size_of(op.output().dtype()), []<class T>(T) -> Run { return choose<T>; });
}

std::optional<Arithmetic> arithmetic_of(const Op& op) {
  if (op[0].dtype() != DType::fp32) return std::nullopt;
  if (op.is(mil::add)) return Arithmetic::add;
  if (op.is(mil::sub)) return Arithmetic::sub;
  if (op.is(mil::mul)) return Arithmetic::mul;
  if (op.is(mil::real_div)) return Arithmetic::div;
  if (op.is(mil::maximum)) return Arithmetic::maximum;
  if (op.is(mil::minimum)) return Arithmetic::minimum;
  return std::nullopt;
}

}  // namespace

ElementLoop loop_of(const Op& op) {
  if (const auto wide = wide_loop_of(op)) return *wide;
  if (op.is(mil::select) && size_of(op.output().dtype()) == sizeof(float))
    return {.run = choose_words, .takes_repeated = true, .cost = 2};
  if (const auto arithmetic = arithmetic_of(op)) {
    const Run run = [](const ElementLoop& loop, const Operand* in, void* out, int64_t count) {
      kernels<ElementwiseKernels>().combine(loop.arithmetic, data<float>(in[0]), in[0].step,
                                            data<float>(in[1]), in[1].step, static_cast<float*>(out), count);
    };
    return {.run = run, .takes_repeated = true, .arithmetic = *arithmetic};
  }
  if (const auto activation = activation_of(op)) {
    const Run run = [](const ElementLoop& loop, const Operand* in, void* out, int64_t count) {
      kernels<ElementwiseKernels>().activate(loop.activation, data<float>(in[0]), static_cast<float*>(out),
                                             count);
    };
    return {.run = run, .cost = 6, .activation = *activation};
  }
  if (const auto affine = affine_of(op)) {
    const Run quantize = [](const ElementLoop& loop, const Operand* in, void* out, int64_t count) {
      kernels<QuantizationKernels>().quantize(loop.affine, data<float>(in[0]), static_cast<uint8_t*>(out),
                                              count);
    };
    const Run dequantize = [](const ElementLoop& loop, const Operand* in, void* out, int64_t count) {
      kernels<QuantizationKernels>().dequantize(loop.affine, data<uint8_t>(in[0]), static_cast<float*>(out),
                                                count);
    };
    return {.run = op[0].dtype() == DType::fp32 ? quantize : dequantize, .cost = 2, .affine = *affine};
  }
  return {.run = scalar_loop(op), .cost = 8};
}

}  // namespace coreml_ep::cpu
