// A mixture of experts. Rows are sorted by expert, and each batch runs a small plan of that expert's layers,
// so it gets the engines that any product does and an expert that no row chose is never read.
// Weights that are not constants are inputs of one plan, which serves every expert.
#include "mil/ops/experts.h"

#include <atomic>
#include <bit>
#include <cstring>
#include <numeric>

#include "cpu/plan.h"

namespace coreml_ep::cpu {
namespace {

constexpr int64_t kMaxRows = 32;         // of a batch: enough to hide the reading of its weights
constexpr int64_t kMaxRowsToPack = 256;  // the same where each batch must also pack its weights
constexpr size_t kMaxPlanInputs = 5;     // x, and two layers with their biases
constexpr int64_t kMaxWorkers = 16;      // each has scratch of its own

using Plans = std::vector<std::unique_ptr<Plan>>;  // by expert

// They outlive the program, since every shape of the model uses the same ones.
std::shared_ptr<const Plans> plans_for(const Op& op, int64_t rows) {
  mil::Key key("expert plans", rows, op.integer("count"), op.integer("activation"), op.real("alpha"),
               op.real("beta"), op.real("limit"), op.flag("round_x"));
  for (size_t i = mil::kFirstExpertWeight; i < op.inputs.size(); ++i) {
    key.add(op[i] ? op[i].constant() : nullptr);
    if (op[i]) key.add(op[i].type());
  }
  return op[mil::kFirstExpertWeight].constant()->derived<Plans>(key, [&] {
    const auto context = make_context();
    auto plans = std::make_shared<Plans>();
    for (int64_t expert = 0; expert < op.integer("count"); ++expert) {
      mil::Builder b(*context, /*node_names=*/nullptr, {.simplify = true});
      b.output("y", mil::apply_expert(op, expert, b.input("x", {DType::fp32, {rows, op[0].dim(1)}})));
      plans->push_back(std::make_unique<Plan>(b.finish(), *context));
    }
    return plans;
  });
}

std::shared_ptr<const Plans> plan_for_any_weights(const Op& op, int64_t rows) {
  const auto context = make_context();
  mil::Builder b(*context, /*node_names=*/nullptr, {.simplify = true});
  const Value x = b.input("x", {DType::fp32, {rows, op[0].dim(1)}});
  Values shares(op.inputs.size());
  for (size_t i = mil::kFirstExpertWeight; i < op.inputs.size(); ++i) {
    if (op[i]) shares[i] = b.input(mil::text("weight", i), mil::expert_share(op, i));
  }
  b.output("y", mil::apply_expert(op, [&](size_t operand) { return shares[operand]; }, x));
  auto plans = std::make_shared<Plans>();
  plans->push_back(std::make_unique<Plan>(b.finish(), *context));
  return plans;
}

// An operand that is an input of the plan.
struct Stack {
  size_t operand;
  int64_t share;  // the elements of one expert
};

// A slot is one choice of one row, and so one row of the result.
struct Batch {
  int32_t expert, first, size;  // its slots start at `first` in the sorted order
};

class Experts {
 public:
  explicit Experts(const Op& op)
      : count_(op.integer("count")), width_(op[0].dim(1)), choices_(op[1].dim(1)), slots_(op[1].count()) {
    const bool constant = mil::has_constant_weights(op);
    for (size_t i = mil::kFirstExpertWeight; !constant && i < op.inputs.size(); ++i) {
      if (op[i]) stacks_.push_back({i, mil::expert_share(op, i).count()});
    }
    max_rows_ =
        std::min<int64_t>(constant ? kMaxRows : kMaxRowsToPack, std::bit_ceil<uint64_t>(op[0].dim(0)));
    size_t arena = 0;
    for (int64_t rows = 1; rows <= max_rows_; rows *= 2) {
      plans_.push_back(constant ? plans_for(op, rows) : plan_for_any_weights(op, rows));
      for (const auto& plan : *plans_.back()) arena = std::max(arena, plan->arena_bytes());
    }
    rows_bytes_ = mil::round_up(max_rows_ * width_ * sizeof(float), 64);
    worker_bytes_ = 2 * rows_bytes_ + mil::round_up(arena, 64);
    workers_ = std::min(kMaxWorkers, slots_);
  }

  int64_t flops() const { return slots_ * plans_[0]->front()->flops(); }
  size_t scratch_bytes() const {
    return workers_ * worker_bytes_ + slots_ * (sizeof(int32_t) + sizeof(Batch));
  }

  void operator()(const Call& call) const {
    auto* order = reinterpret_cast<int32_t*>(call.scratch + workers_ * worker_bytes_);
    auto* batches = reinterpret_cast<Batch*>(order + slots_);
    const int64_t count = sort_into_batches(call.in<int32_t>(1), order, batches);
    std::atomic<int64_t> next = 0;
    call.threads.for_each(std::min<int64_t>({workers_, count, call.threads.count()}), [&](int64_t worker) {
      for (int64_t i = next++; i < count; i = next++)
        run_batch(call, batches[i], order + batches[i].first, call.scratch + worker * worker_bytes_);
    });
  }

 private:
  int64_t sort_into_batches(const int32_t* chosen, int32_t* order, Batch* batches) const {
    std::iota(order, order + slots_, 0);
    std::sort(order, order + slots_,
              [=](int32_t a, int32_t b) { return std::pair(chosen[a], a) < std::pair(chosen[b], b); });
    int64_t count = 0;
    for (int32_t i = 0; i < slots_; ++i) {
      const int32_t expert = chosen[order[i]];
      if (expert < 0 || expert >= count_) fail("there is no expert ", expert, " among ", count_);
      if (count == 0 || batches[count - 1].expert != expert || batches[count - 1].size == max_rows_)
        batches[count++] = {.expert = expert, .first = i, .size = 0};
      ++batches[count - 1].size;
    }
    return count;
  }

  // The batch is filled up with zeros to a power of two.
  void run_batch(const Call& call, const Batch& batch, const int32_t* slots, std::byte* scratch) const {
    const size_t row = width_ * sizeof(float), size = batch.size, padded = std::bit_ceil(size);
    std::byte *x = scratch, *y = x + rows_bytes_, *arena = y + rows_bytes_;
    for (size_t i = 0; i < size; ++i)
      std::memcpy(x + i * row, call.in(0) + slots[i] / choices_ * width_, row);
    std::memset(x + size * row, 0, (padded - size) * row);
    const void* inputs[kMaxPlanInputs] = {x};
    for (size_t i = 0; i < stacks_.size(); ++i)
      inputs[1 + i] = call.in(stacks_[i].operand) + batch.expert * stacks_[i].share;
    void* const outputs[] = {y};
    const Plans& plans = *plans_[std::countr_zero(padded)];
    plans[stacks_.empty() ? batch.expert : 0]->run({inputs, 1 + stacks_.size()}, outputs, arena);
    for (size_t i = 0; i < size; ++i) std::memcpy(call.out() + slots[i] * width_, y + i * row, row);
  }

  int64_t count_, width_, choices_, slots_, max_rows_, workers_;
  size_t rows_bytes_, worker_bytes_;
  std::vector<std::shared_ptr<const Plans>> plans_;  // for 1, 2, 4, ... rows
  std::vector<Stack> stacks_;                        // empty if the weights are constants
};

Step experts(const Op& op) {
  const Experts step(op);
  const uint32_t weights = (1U << op.inputs.size()) - (1U << mil::kFirstExpertWeight);
  return {.run = step,
          .scratch_bytes = step.scratch_bytes(),
          .packed = mil::has_constant_weights(op) ? weights : 0,
          .flops = step.flops()};
}

const Steps kSteps{{&mil::experts, experts}};

}  // namespace
}  // namespace coreml_ep::cpu
