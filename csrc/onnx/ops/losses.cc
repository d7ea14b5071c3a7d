// The two losses. ONNX Runtime has no kernel for them, and expands such a node only after its neighbours have
// become partitions, so without a builder it would cut the model.
#include "mil/ops/reduction.h"
#include "mil/ops/tensor.h"
#include "onnx/choice.h"
#include "onnx/claim.h"
#include "onnx/ops/indexing.h"
#include "onnx/vocabulary.h"

namespace coreml_ep::onnx {
namespace {

class Loss {
 public:
  explicit Loss(Node& node)
      : reduction_(choice<Reduction>(node, "reduction", {"mean", "sum", "none"})),
        ignored_(node.find<int64_t>("ignore_index")) {}

  // The classes are on axis 1 of the scores. A sum over many samples would overflow fp16.
  Value operator()(Value scores, Value targets, Value class_weights) const {
    Builder& b = scores.builder();
    // Its function then has a ReduceMean, which ONNX Runtime gives as 0 for no elements.
    if (targets.count() == 0 && reduction_ == Reduction::mean && !ignored_ && !class_weights)
      return mil::like(scores, 0);
    Value classes = mil::cast(targets, DType::int64), counts;
    if (ignored_) {
      counts = mil::not_equal(classes, b.integer(*ignored_));
      classes = mil::select(counts, classes, b.integer(0));
    }
    const auto counted = [&](Value v) {
      const Value wide = v.dtype() == DType::fp16 ? mil::cast(v, DType::fp32) : v;
      return counts ? mil::select(counts, wide, mil::like(wide, 0)) : wide;
    };
    const Value indices = mil::unsqueeze(classes, 1);
    const Value chosen = mil::squeeze(mil::gather_along_axis(corner(scores, indices, 1), indices, 1), 1);
    const Value weights = counted(class_weights ? mil::gather(class_weights, classes, 0)
                                                : mil::full(mil::like(scores, 1), classes.shape()));
    return mil::cast(reduce(-counted(chosen) * weights, weights), scores.dtype());
  }

 private:
  enum class Reduction : uint8_t { mean, sum, none };

  Value reduce(Value losses, Value weights) const {
    if (reduction_ == Reduction::none) return losses;
    const auto total = [](Value v) {
      return mil::reduce_sum(mil::reshape(v, {v.count()}), {0}, /*keep_dims=*/false);
    };
    return reduction_ == Reduction::sum ? total(losses) : total(losses) / total(weights);
  }

  Reduction reduction_;
  std::optional<int64_t> ignored_;
};

Emitter negative_log_likelihood(Node& node) {
  return [loss = Loss(node)](Builder&, Inputs in) { return loss(in[0], in[1], in[2]); };
}

// LogSoftmax gets a matrix, on which its opsets agree.
Emitter softmax_cross_entropy(Node& node) {
  return [loss = Loss(node), log_softmax = builder_of("LogSoftmax")(node)](Builder& b, Inputs in) -> Outputs {
    const Value last = mil::move_axis(in[0], 1, -1), rows = flatten_at(last, last.rank() - 1);
    const Value scores = mil::move_axis(mil::reshape(log_softmax(b, {{&rows, 1}})[0], last.shape()), -1, 1);
    return {loss(scores, in[1], in[2]), scores};
  };
}

const Operators kOperators{{"NegativeLogLikelihoodLoss", negative_log_likelihood},
                           {"SoftmaxCrossEntropyLoss", softmax_cross_entropy}};

}  // namespace
}  // namespace coreml_ep::onnx
