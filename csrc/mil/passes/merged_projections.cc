// Projections of one value into the queries, keys and values of an attention become one wider product.
#include <cstring>
#include <unordered_map>
#include <utility>

#include "mil/ops/elementwise.h"
#include "mil/ops/linear.h"
#include "mil/passes/passes.h"

namespace coreml_ep::mil {
namespace {

// x · weight + bias, ending in `last`.
struct Projection {
  Op* last;
  Value x, weight, bias;
  int node;
};

// The projection that is only rearranged on its way to `v`, and read by nothing else.
std::optional<Projection> projection_behind(Value v) {
  while (v.only_user() && (v.from(reshape) || v.from(transpose))) v = (*v.producer())[0];
  Op* last = v.only_user() ? v.producer() : nullptr;
  Value bias;
  if (last && last->is(add)) {
    const size_t side = (*last)[0].constant() ? 1 : 0;
    v = (*last)[side];
    bias = v.from(matmul) ? per_index((*last)[1 - side], v, -1) : Value();
    if (!bias || !v.only_user()) return std::nullopt;
  }
  const Op* product = last ? v.from(matmul) : nullptr;
  if (!product || product->flag("transpose_x") || product->flag("transpose_y")) return std::nullopt;
  const Value weight = (*product)[1];
  if (!weight.constant() || weight.rank() != 2 || weight.constant()->small_data()) return std::nullopt;
  return Projection{last, (*product)[0], weight, bias, product->node};
}

// The weights side by side. They hand their bytes over to the result, so that each is still held once.
ConstantRef join_columns(ConstantTable& table, const Values& weights, const Key& key, const Type& type) {
  const size_t rows = type.shape[0], row_bytes = type.bytes() / rows;
  const auto join = [&](std::byte* out) {
    for (const Value weight : weights) {
      const Bytes part = weight.constant()->bytes();
      const size_t width = weight.type().bytes() / rows;
      for (size_t row = 0; row < rows; ++row)
        std::memcpy(out + row * row_bytes, part.get() + row * width, width);
      out += width;
    }
  };
  constexpr int kAtOnce = 1 << 20;  // a recipe this deep is run now and dropped
  ConstantRef joined = table.defer(key, type.bytes(), join, kAtOnce);
  size_t offset = 0;
  for (const Value weight : weights) {
    const size_t width = weight.type().bytes() / rows;
    weight.constant()->release([=](std::byte* out) {
      const Bytes whole = joined->bytes();
      for (size_t row = 0; row < rows; ++row)
        std::memcpy(out + row * width, whole.get() + row * row_bytes + offset, width);
    });
    offset += width;
  }
  return joined;
}

Value merged_product(Builder& b, std::span<const Projection> group) {
  Values weights, biases;
  Type type{group[0].weight.dtype(), {group[0].weight.dim(0), 0}};
  Key key("joined columns", type);
  for (const Projection& each : group) {
    weights.push_back(each.weight);
    biases.push_back(each.bias ? each.bias : full(like(each.x, 0), {each.weight.dim(1)}));
    type.shape[1] += each.weight.dim(1);
    key.add(each.weight.constant());
  }
  ConstantRef joined = b.context().constants.find(key);
  if (!joined) joined = join_columns(b.context().constants, weights, key, type);
  const Value product = dot(group[0].x, b.constant(type, joined));
  const bool biased = std::ranges::any_of(group, [](const Projection& each) { return bool(each.bias); });
  return biased ? product + concat(biases, 0) : product;
}

std::vector<Projection> shared_projections(const Op& attends) {
  std::vector<Projection> group;
  for (size_t i = 3; i-- > 0;) {  // in cross attention, only keys and values have one source
    const auto found = projection_behind(attends[i]);
    if (found && (group.empty() || found->x == group[0].x)) group.insert(group.begin(), *found);
  }
  return group;
}

}  // namespace

void merge_projections(Program& program) {
  const size_t count = program.ops.size();
  // By old op: the range of new ones that must come before it.
  std::unordered_map<const Op*, std::pair<size_t, size_t>> needs;
  for (size_t i = 0; i < count; ++i) {
    const Op& op = *program.ops[i];
    if (!op.is(attention) && !op.is(guarded_attention)) continue;
    const std::vector<Projection> group = shared_projections(op);
    if (group.size() < 2) continue;
    Builder& b = op[0].builder();
    b.set_node(group[0].node);
    const size_t first = program.ops.size();
    const Value merged = merged_product(b, group);
    Ints begin(merged.rank(), 0), end = merged.shape();
    for (const Projection& each : group) {
      end.back() = begin.back() + each.weight.dim(1);
      program.replace(*each.last, slice_by_index.with(merged, begin, end, Ints(merged.rank(), 1)));
      begin.back() = end.back();
      needs[each.last] = {first, program.ops.size()};
    }
  }
  if (needs.empty()) return;
  std::vector<Op*> ordered;
  for (size_t i = 0; i < count; ++i) {
    const auto found = needs.find(program.ops[i]);
    const auto [first, end] = found == needs.end() ? std::pair<size_t, size_t>() : found->second;
    for (size_t added = first; added < end && program.ops[added]; ++added) {
      ordered.push_back(std::exchange(program.ops[added], nullptr));
    }
    ordered.push_back(program.ops[i]);
  }
  program.ops = std::move(ordered);
  program.prune();
}

}  // namespace coreml_ep::mil
