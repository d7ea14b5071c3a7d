// MoEGroupRouter, which chooses a token's experts as DeepSeek-V3 does: first the best groups of experts, and
// then the best experts in those groups. A bias takes part in the choice, but not in the experts' shares.
#include "mil/ops/linear.h"
#include "mil/ops/reduction.h"
#include "mil/ops/tensor.h"
#include "onnx/vocabulary.h"

namespace coreml_ep::onnx {
namespace {

constexpr double kLeastScore = 1e-20;  // so that its logarithm is finite

// Each row's k greatest and their places. Of equal ones the earlier comes first.
Values best(Value x, int64_t k) { return mil::topk(x, k, -1, /*ascending=*/false); }

class GroupRouter {
 public:
  explicit GroupRouter(Node& node)
      : choices_(node.require<int64_t>("top_k")),
        groups_(node.integer("n_group", 1)),
        chosen_groups_(node.integer("topk_group", 1)),
        summed_(node.integer("group_topk", 2)),
        sentinel_(node.real("router_sentinel", -10000)),
        routes_(node.has_output(0)) {
    if (choices_ < 1 || summed_ < 1) node.refuse("its top_k or its group_topk is not positive");
    if (chosen_groups_ < 1 || chosen_groups_ > groups_)
      node.refuse("it chooses ", chosen_groups_, " of ", groups_, " groups");
  }

  Outputs operator()(Builder&, Inputs in) const {
    if (in[0].rank() < 2) fail("the logits ", in[0].shape(), " need an axis for tokens and one for experts");
    Value logits = mil::cast(flatten_at(in[0], in[0].rank() - 1), DType::fp32);
    if (in[2]) {
      if (in[2].rank() != 2) fail("projection_weight must be a matrix, but is ", in[2].shape());
      logits =
          mil::matmul(logits, mil::cast(in[2], DType::fp32), /*transpose_x=*/false, /*transpose_y=*/true);
    }
    const int64_t experts = logits.dim(1);
    if (in[1].count() != experts) fail("expert_bias ", in[1].shape(), " does not fit ", experts, " experts");
    if (experts % groups_ != 0 || choices_ > experts)
      fail("cannot choose ", choices_, " of ", experts, " experts in ", groups_, " equal groups");
    const Value scores = mil::sigmoid(logits), biased = scores + mil::reshape(in[1], {experts});
    if (!routes_) return {{}, biased, scores};

    const Value chosen = choose(biased);
    const Value logs =
        mil::log(mil::maximum(mil::gather_along_axis(scores, chosen, 1), like(scores, kLeastScore)));
    const Value routed =
        mil::scatter_along_axis(full(like(scores, sentinel_), scores.shape()), chosen, logs, 1, "update");
    return {mil::cast(routed, in[0].dtype()), biased, scores};
  }

 private:
  // The experts [tokens, k]. The chosen groups may hold fewer than top_k.
  Value choose(Value biased) const {
    if (chosen_groups_ == groups_) return best(biased, choices_)[1];
    const int64_t tokens = biased.dim(0), size = biased.dim(1) / groups_;
    const Value leaders = best(mil::reshape(biased, {tokens, groups_, size}), std::min(summed_, size))[0];
    const Value ranked = best(mil::reduce_sum(leaders, {2}, /*keep_dims=*/false), chosen_groups_)[1];
    // The groups go back into their order, so that a tie between them falls to the earlier expert.
    const Value groups = mil::topk(ranked, chosen_groups_, 1, /*ascending=*/true)[0];
    const Value candidates = mil::reshape(unsqueeze(groups * size, 2) + arange(biased.builder(), size),
                                          {tokens, chosen_groups_ * size});
    const Value places =
        best(mil::gather_along_axis(biased, candidates, 1), std::min(choices_, candidates.dim(1)))[1];
    return mil::gather_along_axis(candidates, places, 1);
  }

  int64_t choices_, groups_, chosen_groups_;
  int64_t summed_;  // a group scores the sum of so many of its best experts
  float sentinel_;  // what the other experts get
  bool routes_;     // otherwise it only gives every expert's scores
};

const Operators kOperators{{"com.microsoft.MoEGroupRouter", [](Node& node) { return GroupRouter(node); }}};

}  // namespace
}  // namespace coreml_ep::onnx
