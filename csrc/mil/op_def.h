// How an op is defined: its MIL name, operands, parameters and type rule, in one constant.
// The constant builds the op when called, `mil::softmax(x, -1)`, and matches it, `value.from(mil::softmax)`.
#pragma once

#include "mil/program.h"

namespace coreml_ep::mil {

// The element types that an op computes on. The builder checks them and widens short ones.
enum class Domain : uint8_t {
  any,      // moves data of any type without arithmetic
  floats,   // every operand has the same float type
  numbers,  // every operand has the same type; kernels see fp32, int32 or int64
  bools,
  mixed,  // the type rule checks the operands; kernels see fp32 in place of fp16
};

// Parameter types. The builder counts negative ones from the end of the first operand, and sorts axes.
struct Axis {
  int64_t index;
  Axis(int64_t index) : index(index) {}
};
struct Axes : Ints {
  using Ints::Ints;
  Axes(const Ints& axes) : Ints(axes) {}
};

// Receives an op's output types.
struct OutputTypes {
  std::array<Type, 4> types;
  size_t size = 0;
  void add(DType dtype, const Shape& shape) {
    types.at(size).dtype = dtype;
    types[size++].shape = shape;
  }
};

struct Semantics {
  Domain domain;
  // Checks the operands and parameters, so that kernels can trust them, and gives the output types.
  void (*infer)(const Op& op, OutputTypes& out);
  // An existing or simpler value that equals the result, or null. Always applied, after `infer`.
  Value (*shortcut)(const Op& op) = nullptr;
  // Set for an op that MIL lacks: the same results from simpler ops. Legalising always applies it, and
  // the CPU back end does if it has no kernel for the op.
  Values (*expand)(const Op& op) = nullptr;
  bool compressed = false;  // decodes a weight, so it is not folded
};

struct OpDef : Semantics {
  static constexpr size_t kMaxNames = 12;
  std::string_view name;
  std::array<std::string_view, kMaxNames> operands{}, params{};  // MIL's names
  std::array<Param::Kind, kMaxNames> kinds{};                    // of the parameters
  uint8_t operand_count = 0, param_count = 0;
  uint16_t optional_operands = 0;  // a bit for each that may be null
  bool variadic = false;           // its one operand is a list
};

// Adds the op to the program that its first operand belongs to.
Values emit(const Arguments& arguments);

namespace detail {

inline void put(Arguments& a, Value value) { a.inputs.push_back(value); }
inline void put(Arguments& a, const Values& values) { a.inputs.append(values); }
inline void put(Arguments& a, int64_t v) { a.params.push_back({v, 0, {}, {}}); }
inline void put(Arguments& a, bool v) { put(a, int64_t{v}); }
inline void put(Arguments& a, DType v) { put(a, static_cast<int64_t>(v)); }
inline void put(Arguments& a, Axis v) { put(a, v.index); }
inline void put(Arguments& a, double v) { a.params.push_back({0, v, {}, {}}); }
inline void put(Arguments& a, const std::string_view& v) { a.params.push_back({0, 0, v, {}}); }
inline void put(Arguments& a, const Ints& v) { a.params.push_back({0, 0, {}, v}); }
template <class Record>
  requires std::is_trivially_copyable_v<Record>
void put(Arguments& a, const Record& v) {
  put(a, std::string_view(reinterpret_cast<const char*>(&v), sizeof v));
}

template <class T>
constexpr Param::Kind kind_of() {
  using enum Param::Kind;
  if (std::is_same_v<T, double>) return real;
  if (std::is_same_v<T, bool>) return flag;
  if (std::is_same_v<T, std::string_view>) return text;
  if (std::is_same_v<T, DType>) return dtype;
  if (std::is_same_v<T, Ints>) return ints;
  if (std::is_same_v<T, Axis>) return axis;
  if (std::is_same_v<T, Axes>) return axes;
  return std::is_class_v<T> ? record : integer;
}

}  // namespace detail

template <class Signature>
struct Def;

// Arguments are Value (or one Values) for operands, and int64_t, double, bool, string_view, DType, Ints,
// Axis or Axes for parameters. The result is Value, or Values for an op with several outputs.
// An op that never leaves its back end may take one plain struct as its only parameter: see Op::record.
// Records are compared by their bytes, so padding can make CSE miss a pair, but never merge a wrong one.
template <class Result, class... Args>
struct Def<Result(Args...)> : OpDef {
  // `names` has one word per argument; "?" ends that of an optional operand.
  constexpr Def(std::string_view mil_name, std::string_view names, Semantics semantics)
      : OpDef{semantics, mil_name} {
    (declare<Args>(names), ...);
  }

  Arguments with(const Args&... args) const {
    Arguments arguments;
    arguments.def = this;
    (detail::put(arguments, args), ...);
    return arguments;
  }

  Result operator()(const Args&... args) const {
    if constexpr (std::is_same_v<Result, Values>) {
      return emit(with(args...));
    } else {
      return emit(with(args...))[0];
    }
  }

 private:
  template <class T>
  constexpr void declare(std::string_view& names) {
    std::string_view word = names.substr(0, names.find(' '));
    names.remove_prefix(std::min(names.size(), word.size() + 1));
    if constexpr (std::is_same_v<T, Value> || std::is_same_v<T, Values>) {
      if (word.back() == '?') {
        optional_operands |= 1 << operand_count;
        word.remove_suffix(1);
      }
      variadic = std::is_same_v<T, Values>;
      operands[operand_count++] = word;
    } else {
      kinds[param_count] = detail::kind_of<T>();
      params[param_count++] = word;
    }
  }
};

// Lists ops so that a written package can be read back by name. Each family has one at namespace scope.
struct OpFamily {
  OpFamily(std::initializer_list<const OpDef*> defs);
};
std::span<const OpDef* const> all_ops();
const OpDef* find_op(std::string_view name);

}  // namespace coreml_ep::mil
