// TfIdfVectorizer on integers.
#include "mil/ops/ngrams.h"

#include <algorithm>

#include "mil/ops/tensor.h"
#include "onnx/choice.h"
#include "onnx/vocabulary.h"

namespace coreml_ep::onnx {
namespace {

// The n-grams of one length, as count_ngrams takes them.
struct Table {
  mil::Type type;
  mil::ConstantRef data;
};

// The pool lists the 1-grams, then the 2-grams and so on. `columns` has an entry for each n-gram in turn.
std::vector<Table> read_pool(Node& node, const Ints& columns) {
  const Ints pool = node.require<Ints>("pool_int64s"), starts = node.require<Ints>("ngram_counts");
  const int64_t shortest = node.require<int64_t>("min_gram_length"),
                longest = node.require<int64_t>("max_gram_length");
  std::vector<Table> tables;
  size_t next = 0;
  for (int64_t n = 1; n <= std::ssize(starts); ++n) {
    const int64_t begin = starts[n - 1], end = n < std::ssize(starts) ? starts[n] : std::ssize(pool);
    if (begin < 0 || begin > end || end > std::ssize(pool) || (end - begin) % n != 0 ||
        next + (end - begin) / n > columns.size())
      node.refuse("its ngram_counts do not fit its pool and its ngram_indexes");
    Ints rows;
    for (int64_t at = begin; at < end; at += n) {
      rows.append(std::span<const int64_t>(pool).subspan(at, n));
      rows.push_back(columns[next++]);
    }
    if (n < shortest || n > longest || rows.empty()) continue;
    const mil::Type type{DType::int64, {(end - begin) / n, n + 1}};
    tables.push_back({type, mil::Constant::copy_of(rows.data(), type.bytes())});
  }
  return tables;
}

// The attribute has the weights by n-gram. Absent if n-grams that share a column differ in weight.
std::optional<std::vector<float>> weights_by_column(const std::vector<float>& given, const Ints& columns,
                                                    int64_t width) {
  std::vector<float> weights(given.empty() ? 0 : width);
  for (size_t i = 0; i < given.size(); ++i) weights[columns[i]] = given[i];
  for (size_t i = 0; i < given.size(); ++i) {
    if (weights[columns[i]] != given[i]) return std::nullopt;
  }
  return weights;
}

Emitter tf_idf(Node& node) {
  enum class Mode : uint8_t { counts, weights, weighted_counts };
  node.input_type(0);
  node.only_on_cpu("Core ML cannot look up n-grams");
  const auto mode = choice<Mode>(node, "mode", {"TF", "IDF", "TFIDF"});
  const Ints columns = node.require<Ints>("ngram_indexes");
  const int64_t skip = node.require<int64_t>("max_skip_count");
  if (columns.empty() || std::ranges::min(columns) < 0 || std::ranges::max(columns) > INT32_MAX || skip < 0)
    node.refuse("its ngram_indexes or its max_skip_count are out of range");
  const int64_t width = std::ranges::max(columns) + 1;
  auto given = node.find<std::vector<float>>("weights").value_or(std::vector<float>());
  if (mode == Mode::counts) given.clear();
  if (!given.empty() && given.size() != columns.size())
    node.refuse("it does not have one weight for each n-gram");
  // Without a weight for each column, each n-gram is counted and weighed apart.
  const auto by_column = weights_by_column(given, columns, width);
  const bool apart = !by_column;
  if (apart && mode == Mode::weights) node.refuse("the last n-gram that is found decides a column's weight");
  const int64_t counters = apart ? std::ssize(columns) : width;
  return [=, weights = by_column.value_or(given),
          tables = read_pool(node, apart ? mil::iota(0, counters) : columns)](Builder& b, Inputs in) {
    if (in[0].rank() > 2) fail("the input ", in[0].type(), " has more than two axes");
    const Value x = mil::with_rank(mil::cast(in[0], DType::int64), 2);
    Value y;
    for (const Table& table : tables) {
      const Value counts =
          mil::count_ngrams(x, b.constant(table.type, table.data), std::min(skip, x.dim(1)) + 1, counters);
      y = y ? y + counts : counts;
    }
    if (!y) y = mil::full(b.scalar(DType::fp32, 0), {x.dim(0), counters});
    if (mode == Mode::weights) y = mil::sign(y);
    if (!weights.empty()) y = y * b.floats({counters}, weights);
    if (apart) y = mil::scatter(mil::full(like(y, 0), {x.dim(0), width}), b.ints(columns), y, 1, "add");
    return in[0].rank() == 2 ? y : mil::squeeze(y, 0);
  };
}

const Operators kOperators{{"TfIdfVectorizer", tf_idf}};

}  // namespace
}  // namespace coreml_ep::onnx
