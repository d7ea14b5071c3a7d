// Einsum, as diagonals and sums within each operand and then one matrix product per further operand.
#include <map>

#include "mil/ops/linear.h"
#include "mil/ops/reduction.h"
#include "mil/ops/tensor.h"
#include "onnx/node.h"

namespace coreml_ep::onnx {
namespace {

constexpr std::string_view kEllipsis = "...";

// A label is a letter. The axes that an ellipsis stands for are labelled -1, -2, ... from its end.
using Labels = Ints;

struct Equation {
  std::vector<std::string> inputs;
  std::optional<std::string> output;
};

bool is_term(std::string term) {
  if (const size_t at = term.find(kEllipsis); at != std::string::npos) term.erase(at, kEllipsis.size());
  return std::ranges::all_of(term, [](char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); });
}

Equation parse(Node& node) {
  const std::string given = node.require<std::string>("equation");
  std::string text = given;
  std::erase(text, ' ');
  Equation equation{.inputs = {""}};
  const size_t arrow = text.find("->");
  if (arrow != std::string::npos) equation.output = text.substr(arrow + 2);
  for (const char c : text.substr(0, arrow)) {
    if (c == ',') {
      equation.inputs.emplace_back();
    } else {
      equation.inputs.back() += c;
    }
  }
  if (equation.inputs.size() != node.input_count() || !std::ranges::all_of(equation.inputs, is_term) ||
      !is_term(equation.output.value_or(""))) {
    node.refuse("its equation ", given, " is not valid for ", node.input_count(), " inputs");
  }
  return equation;
}

Labels labels_of(std::string_view term, int64_t ellipsis_rank) {
  const size_t at = std::min(term.find(kEllipsis), term.size());
  Labels labels(term.begin(), term.begin() + at);
  if (at == term.size()) return labels;
  labels.append(mil::iota(-ellipsis_rank, 0));
  labels.append(Labels(term.begin() + at + kEllipsis.size(), term.end()));
  return labels;
}

int64_t position(const Labels& labels, int64_t label) {
  return std::ranges::find(labels, label) - labels.begin();
}

template <class Test>
Labels those(const Labels& labels, Test test) {
  Labels chosen;
  std::ranges::copy_if(labels, std::back_inserter(chosen), test);
  return chosen;
}

Labels joined(std::initializer_list<Labels> groups) {
  Labels all;
  for (const Labels& group : groups) all.append(group);
  return all;
}

// A tensor with a label for each axis.
struct Operand {
  Value value;
  Labels labels;

  bool has(int64_t label) const { return labels.contains(label); }

  Ints axes_of(const Labels& some) const {
    Ints axes;
    for (const int64_t label : some) axes.push_back(position(labels, label));
    return axes;
  }

  Shape sizes_of(const Labels& some) const {
    Shape sizes;
    for (const int64_t axis : axes_of(some)) sizes.push_back(value.dim(axis));
    return sizes;
  }

  Value ordered(const Labels& order) const { return mil::transpose(value, axes_of(order)); }

  // With one axis for each group of labels.
  Value grouped(std::initializer_list<Labels> groups) const {
    Shape shape;
    for (const Labels& group : groups) shape.push_back(mil::product(sizes_of(group)));
    return mil::reshape(ordered(joined(groups)), shape);
  }
};

// Leaves each label once. A diagonal is every (n + 1)th element of the flattened square.
Operand diagonals(Operand x) {
  for (int64_t second = 0; second < x.value.rank(); ++second) {
    const int64_t label = x.labels[second], first = position(x.labels, label), size = x.value.dim(second);
    if (first == second) continue;
    if (x.value.dim(first) != size) fail("axes ", first, " and ", second, " of ", x.value.shape(), " differ");
    const Value square = mil::move_axis(x.value, second, first + 1);
    Shape shape = square.shape();
    shape.erase(first);
    shape[first] = size * size;
    x.labels.erase(second);
    return diagonals({mil::slice(mil::reshape(square, shape), first, 0, size * size, size + 1), x.labels});
  }
  return x;
}

Operand summed_to(const Operand& x, const Labels& needed) {
  const Labels dropped = those(x.labels, [&](int64_t label) { return !needed.contains(label); });
  return {mil::reduce_sum(x.value, x.axes_of(dropped), /*keep_dims=*/false),
          those(x.labels, [&](int64_t label) { return needed.contains(label); })};
}

// Sums the product over the shared labels that are not `needed`.
Operand contract(const Operand& x, const Operand& y, const Labels& needed) {
  const Labels batch = those(x.labels, [&](int64_t label) { return y.has(label) && needed.contains(label); });
  const Labels inner =
      those(x.labels, [&](int64_t label) { return y.has(label) && !needed.contains(label); });
  const Labels rows = those(x.labels, [&](int64_t label) { return !y.has(label); });
  const Labels columns = those(y.labels, [&](int64_t label) { return !x.has(label); });
  if (rows.empty() && columns.empty()) return summed_to({x.value * y.ordered(x.labels), x.labels}, needed);
  // Where y ends with the summed labels, the product reads it transposed instead of copying it.
  const bool transposed = !inner.empty() && inner.contains(y.labels.back());
  const Value left = x.grouped({batch, rows, inner});
  const Value right = transposed ? y.grouped({batch, columns, inner}) : y.grouped({batch, inner, columns});
  const Value product =
      inner.empty() ? left * right : mil::matmul(left, right, /*transpose_x=*/false, transposed);
  return {mil::reshape(product, joined({x.sizes_of(batch), x.sizes_of(rows), y.sizes_of(columns)})),
          joined({batch, rows, columns})};
}

// Without an output term: the ellipsis, then the letters that occur once, in ASCII order.
Labels output_labels(const Equation& equation, const Labels& all) {
  const int64_t ellipsis_rank = all.empty() ? 0 : std::max<int64_t>(0, -std::ranges::min(all));
  Labels labels = those(all, [&](int64_t label) { return label > 0 && std::ranges::count(all, label) == 1; });
  std::ranges::sort(labels);
  if (!equation.output) return joined({mil::iota(-ellipsis_rank, 0), labels});
  labels = labels_of(*equation.output, ellipsis_rank);
  for (const int64_t label : labels) {
    if (!all.contains(label) || std::ranges::count(labels, label) > 1) {
      fail("each letter of the output ", *equation.output, " must occur in it once, and in an input");
    }
  }
  return labels;
}

// A unit axis that broadcasts is the same as no axis. Afterwards a label has one size everywhere.
void drop_broadcast_axes(std::vector<Operand>& operands) {
  std::map<int64_t, int64_t> sizes;
  for (const Operand& x : operands) {
    for (const int64_t label : x.labels) {
      const int64_t own = x.sizes_of({label})[0];
      int64_t& size = sizes.try_emplace(label, 1).first->second;
      if (size != 1 && own != 1 && size != own) fail("the sizes ", size, " and ", own, " share a label");
      if (own != 1) size = own;
    }
  }
  for (Operand& x : operands) {
    const Labels kept =
        those(x.labels, [&](int64_t label) { return x.sizes_of({label})[0] == sizes[label]; });
    x = {mil::reshape(x.value, x.sizes_of(kept)), kept};
  }
}

Emitter einsum(Node& node) {
  return [equation = parse(node)](Builder&, Inputs in) {
    std::vector<Operand> operands;
    Labels all;
    for (size_t i = 0; i < in.size(); ++i) {
      const std::string& term = equation.inputs[i];
      const int64_t unnamed = in[i].rank() - std::ssize(labels_of(term, 0));
      const Labels labels = labels_of(term, std::max<int64_t>(unnamed, 0));
      if (std::ssize(labels) != in[i].rank())
        fail("the term ", term, " does not fit the shape ", in[i].shape());
      all.append(labels);
      operands.push_back(diagonals({in[i], labels}));
    }
    const Labels output = output_labels(equation, all);
    drop_broadcast_axes(operands);

    Operand result = operands[0];
    for (size_t i = 1; i < operands.size(); ++i) {
      Labels needed = output;
      for (size_t later = i + 1; later < operands.size(); ++later) needed.append(operands[later].labels);
      result = contract(summed_to(result, joined({needed, operands[i].labels})),
                        summed_to(operands[i], joined({needed, result.labels})), needed);
    }
    return summed_to(result, output).ordered(output);
  };
}

const Operators kOperators{{"Einsum", einsum}};

}  // namespace
}  // namespace coreml_ep::onnx
