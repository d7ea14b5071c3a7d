// The typed program: values, the ops that compute them in order, and its inputs and outputs.
// Builder makes one; ops/ defines what may stand in it.
#pragma once

#include <array>
#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "mil/constant.h"
#include "mil/types.h"

namespace coreml_ep::mil {

class Builder;
struct Op;
struct OpDef;
struct Storage;

struct Var {
  Type type;
  Op* producer = nullptr;  // null for constants and inputs
  ConstantRef constant;
  Builder* builder = nullptr;  // only while the program is being built
  int id = 0;                  // below Program::value_count()
  int uses = 0;                // by ops and as an output; set by Program::prune
  Op* last_user = nullptr;     // set by Program::prune
};

// A handle to a tensor in a program. A null one stands for an absent optional operand.
class Value {
 public:
  Value() = default;
  explicit Value(Var* var) : var_(var) {}
  explicit operator bool() const { return var_ != nullptr; }
  friend bool operator==(Value, Value) = default;

  const Type& type() const { return var_->type; }
  DType dtype() const { return var_->type.dtype; }
  const Shape& shape() const { return var_->type.shape; }
  int64_t rank() const { return static_cast<int64_t>(shape().size()); }
  int64_t dim(int64_t axis) const { return shape()[wrap_axis(axis, rank())]; }
  int64_t count() const { return type().count(); }

  int id() const { return var_->id; }
  int uses() const { return var_->uses; }
  Op* only_user() const { return var_->uses == 1 ? var_->last_user : nullptr; }
  Op* producer() const { return var_->producer; }
  inline Op* from(const OpDef& def) const;  // the producer if it is a `def`, else null
  Builder& builder() const { return *var_->builder; }
  Var* var() const { return var_; }

  const ConstantRef& constant() const { return var_->constant; }  // null for a computed value
  // The elements of a constant of any type. These fail for a computed value.
  Ints ints() const;
  std::vector<double> reals() const;
  int64_t integer() const;               // the only element
  double real() const;                   // the only element
  std::optional<double> scalar() const;  // the element, if this is a constant with exactly one

 private:
  Var* var_ = nullptr;
};

using Values = SmallVector<Value, 4>;

// A parameter of an op: a literal that is known when the program is built.
struct Param {
  enum class Kind : uint8_t { integer, real, flag, text, dtype, ints, axis, axes, record };

  int64_t integer = 0;  // also a flag, a dtype or an axis
  double real = 0;
  std::string_view text;          // also the bytes of a record
  std::span<const int64_t> ints;  // also axes
};

struct Op {
  const OpDef* def = nullptr;
  std::span<Value> inputs;  // one per operand of `def`, unless it is variadic
  std::span<Param> params;
  std::span<Value> outputs;
  int node = -1;  // the ONNX node that it came from: see Program::node_name

  bool is(const OpDef& other) const { return def == &other; }
  Value operator[](size_t i) const { return inputs[i]; }
  Value output(size_t i = 0) const { return outputs[i]; }

  const Param& param(std::string_view name) const;
  int64_t integer(std::string_view name) const { return param(name).integer; }
  float real(std::string_view name) const { return static_cast<float>(param(name).real); }
  bool flag(std::string_view name) const { return param(name).integer != 0; }
  std::string_view text(std::string_view name) const { return param(name).text; }
  DType dtype(std::string_view name) const { return static_cast<DType>(param(name).integer); }
  Ints ints(std::string_view name) const { return param(name).ints; }
  // The struct that an op of a back end's own takes as its only parameter.
  template <class Record>
  Record record() const {
    Record record;
    std::memcpy(&record, record_bytes(sizeof record), sizeof record);
    return record;
  }
  const void* record_bytes(size_t size) const;  // fails unless the op has a record of this size
};

Op* Value::from(const OpDef& def) const {
  return var_->producer && var_->producer->is(def) ? var_->producer : nullptr;
}

// An op's operands and parameters before it is added. It points at the caller's shapes and strings.
struct Arguments {
  const OpDef* def = nullptr;
  SmallVector<Value, 8> inputs;
  SmallVector<Param, 8> params;
};

// Random numbers that the runtime draws for every run, so that all back ends see the same ones.
struct Noise {
  enum class Kind : uint8_t { uniform, normal };  // fp32 in [0, 1), or with mean 0 and deviation 1
  Kind kind = Kind::uniform;
  std::optional<uint64_t> seed;
};

struct Port {
  std::string name;
  Value value;
  std::optional<Noise> noise = std::nullopt;  // inputs only
};

using NodeNames = std::shared_ptr<const std::vector<std::string>>;

// An output may be a constant, an input, or the same value as another output. An input may be unread.
// A value without elements is always a constant, even as an input.
class Program {
 public:
  Program();
  Program(Program&&) noexcept;
  Program& operator=(Program&&) noexcept;
  ~Program();

  std::vector<Port> inputs, outputs;
  std::vector<Op*> ops;  // producers first
  NodeNames node_names;

  int value_count() const;
  std::string_view node_name(int node) const;  // empty for -1

  // Drops the ops that no output needs, and counts each value's uses.
  void prune();
  // Turns `op` into another op with the same outputs, whose types are trusted, and whose inputs must be
  // computed before it. This is how a chain is fused: replace its last op, then prune.
  void replace(Op& op, const Arguments& arguments);
  std::string to_text() const;

 private:
  friend class Builder;
  std::unique_ptr<Storage> storage_;
};

}  // namespace coreml_ep::mil
