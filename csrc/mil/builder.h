// Builds a program op by op. Each op is checked and typed as it is added, shared with an equal earlier
// op, folded with the real kernel if its operands are constant, and offered to the simplifying rules.
#pragma once

#include <functional>

#include "mil/constant_table.h"
#include "mil/error.h"
#include "mil/op_def.h"

namespace coreml_ep::mil {

// Computes an op from its operands' bytes. It must not refer to the Op that it was made from.
using Evaluation = std::function<void(std::span<const Bytes> inputs, std::span<std::byte* const> outputs)>;

// What the programs of one partition share. cpu::make_context() gives one.
struct Context {
  Evaluation (*evaluator)(const Op& op) = nullptr;  // gives an empty function if there is no kernel
  ConstantTable constants;
};

struct BuildOptions {
  bool simplify = false;        // apply the rules of rules.h
  bool expand_weights = false;  // fold compressed weights too
};

class Builder {
 public:
  explicit Builder(Context& context, NodeNames node_names = nullptr, BuildOptions options = {});
  Builder(const Builder&) = delete;
  Builder& operator=(const Builder&) = delete;
  ~Builder();

  Value input(std::string name, const Type& type);
  Value noise(const Shape& shape, Noise noise);  // a hidden fp32 input
  void output(std::string name, Value value);
  Program finish();  // pruned; the builder is spent

  Value constant(const Type& type, const ConstantRef& data);
  Value constant(const Type& type, const void* data);  // copied
  Value scalar(DType dtype, double value);
  Value integer(int64_t value, DType dtype = DType::int64);
  Value ints(std::span<const int64_t> values, DType dtype = DType::int64);  // a vector
  Value floats(const Shape& shape, std::span<const float> values);
  // A table that `fill` writes only when needed, perhaps later and more than once, so it captures by
  // value. `key` and the type must determine the content.
  Value generated(const Type& type, Key key, Constant::Recipe fill);

  Values add(const Arguments& arguments);
  void set_node(int node);  // the ONNX node of the ops that follow
  Context& context();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// `op` with other operands. It may be an op of another program.
Values emit_like(const Op& op, std::span<const Value> inputs);
// The same in fp32: fp16 operands are cast up, and outputs keep their wide type.
Values emit_in_fp32(const Op& op, std::span<const Value> inputs);
// The results of a composite's `expand` for other operands.
Values expand_like(const Op& op, std::span<const Value> inputs);

// Returns what stands for `op`'s outputs, given what stands for its inputs; or nothing to copy the op.
// `op` still shows the old program, with its producers and use counts.
using Rewriter = std::function<Values(const Op& op, std::span<const Value> inputs)>;

struct Rewrite {
  Rewriter op;
  // These default to a copy. `input` must call Builder::input once; noise stays noise.
  std::function<Value(Builder& b, const Port& port)> input = nullptr;
  std::function<Value(const Port& port, Value value)> output = nullptr;  // what the output becomes
  std::function<void(Builder& b)> finally = nullptr;                     // may add further outputs
  BuildOptions options = {};
};

// A new program from an old one. Errors name the ONNX node.
Program rewrite(const Program& program, Context& context, const Rewrite& how);

// Whether ORT_COREML_DISABLE_PASSES, a list of names or "all", switches off an optional rule or pass.
bool is_disabled(std::string_view pass);

}  // namespace coreml_ep::mil
