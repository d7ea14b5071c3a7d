// Whatever elementwise ops compute from one quantised tensor and single numbers has at most 256 results.
// Folding the same ops over all bytes gives them as a table, and one lookup takes the place of the ops.
#include "cpu/ops/quantized.h"
#include "cpu/passes/passes.h"
#include "mil/ops/elementwise.h"
#include "mil/ops/quantized.h"
#include "mil/ops/tensor.h"

namespace coreml_ep::cpu {
namespace {

constexpr int64_t kEntries = 256;

// A value as a function of `bytes`.
struct Tabulated {
  Value bytes, table;
};

// The tensor of bytes that alone decides each value, or null. Values are those of the old program.
std::vector<Value> find_sources(const mil::Program& program) {
  std::vector<Value> sources(program.value_count());
  for (const Op* op : program.ops) {
    if (!mil::is_elementwise(*op) && !affine_of(*op)) continue;
    Value source;
    bool single = true;
    for (const Value input : op->inputs) {
      if (!input || input.scalar()) continue;
      const Value next = sources[input.id()]       ? sources[input.id()]
                         : op->is(mil::dequantize) ? input
                                                   : Value();
      single &= next && (!source || source == next) && input.shape() == op->output().shape();
      source = next;
    }
    // Integer division could fail for a byte that never occurs.
    if (single && (op->is(mil::dequantize) || mil::is_float((*op)[0].dtype()) || op->is(mil::select)))
      sources[op->output().id()] = source;
  }
  return sources;
}

Value all_bytes(mil::Builder& b, DType dtype) {
  return b.generated({dtype, {kEntries}}, mil::Key("all bytes"), [](std::byte* out) {
    for (int i = 0; i < kEntries; ++i) out[i] = static_cast<std::byte>(i);
  });
}

}  // namespace

void tabulate(mil::Program& program, mil::Context& context, const Settings& /*settings*/) {
  const auto is_quantize = [](const Op* op) { return op->is(mil::quantize); };
  if (std::ranges::none_of(program.ops, is_quantize)) return;
  const std::vector<Value> sources = find_sources(program);
  // A plain change of scale is as fast without a table.
  const auto ends_table = [&](const Op* op) {
    return is_quantize(op) && sources[op->output().id()] && !(*op)[0].from(mil::dequantize);
  };
  if (std::ranges::none_of(program.ops, ends_table)) return;

  std::vector<Tabulated> tables(program.value_count());
  const auto step = [&](const Op& op, std::span<const Value> in) -> Values {
    if (!sources[op.output().id()]) return {};
    Tabulated& result = tables[op.output().id()];
    Values operands;
    for (size_t i = 0; i < in.size(); ++i) {
      if (!in[i] || op[i].scalar()) {
        operands.push_back(in[i] ? mil::reshape(in[i], {}) : Value());
        continue;
      }
      const Tabulated known = sources[op[i].id()]
                                  ? tables[op[i].id()]
                                  : Tabulated{in[i], all_bytes(in[i].builder(), in[i].dtype())};
      result.bytes = known.bytes;
      operands.push_back(known.table);
    }
    result.table = mil::emit_like(op, operands)[0];
    return ends_table(&op) ? Values{look_up(result.bytes, result.table)} : Values();
  };
  program = mil::rewrite(program, context, {step});
}

}  // namespace coreml_ep::cpu
