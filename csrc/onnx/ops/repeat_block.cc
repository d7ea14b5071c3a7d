// NGramRepeatBlock: bans each token that would complete an n-gram which its sequence already has.
#include <cmath>

#include "mil/ops/bounds.h"
#include "mil/ops/reduction.h"
#include "mil/ops/tensor.h"
#include "onnx/vocabulary.h"

namespace coreml_ep::onnx {
namespace {

// For each of the `count` n-grams of a row, whether it begins with the row's last n - 1 tokens.
Value begins_with_tail(Value ids, int64_t count) {
  Value matches = mil::full(ids.builder().scalar(DType::boolean, 1), {ids.dim(0), count});
  for (int64_t i = 0; count + i < ids.dim(1); ++i) {
    const Value same =
        mil::equal(mil::slice(ids, 1, i, count + i), mil::slice(ids, 1, count + i, count + i + 1));
    matches = i == 0 ? same : mil::logical_and(matches, same);
  }
  return matches;
}

Emitter ngram_repeat_block(Node& node) {
  const auto n = node.require<int64_t>("ngram_size");
  if (n < 1) node.refuse("its ngram_size is not positive");
  return [=](Builder&, Inputs in) {
    const Value ids = in[0], scores = in[1];
    if (ids.rank() != 2 || scores.rank() != 2 || ids.dim(0) != scores.dim(0))
      fail("the ids ", ids.type(), " and the scores ", scores.type(), " must be matrices of one height");
    const int64_t count = ids.dim(1) - n + 1;
    if (count <= 0 || scores.count() == 0) return scores;
    const Value banned = begins_with_tail(ids, count);
    const Value endings = mil::select(banned, mil::slice(ids, 1, n - 1, ids.dim(1)), mil::like(ids, 0));
    const Value tokens = mil::check_bounds(endings, scores.dim(1) - 1, "banned token");

    // Every n-gram writes one score. One that bans nothing repeats a ban of its row, and a row without bans
    // writes its first score back.
    const Value places = mil::select(banned, tokens, mil::reduce_max(tokens, {1}, /*keep_dims=*/true));
    const Value has_bans = mil::reduce_max(banned, {1}, /*keep_dims=*/true);
    const Value written = mil::select(has_bans, mil::like(scores, -INFINITY), mil::slice(scores, 1, 0, 1));
    return mil::scatter_along_axis(scores, places, mil::broadcast_to(written, places.shape()), 1, "update");
  };
}

const Operators kOperators{{"com.microsoft.NGramRepeatBlock", ngram_repeat_block}};

}  // namespace
}  // namespace coreml_ep::onnx
