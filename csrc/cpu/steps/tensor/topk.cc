// The best k elements of each lane of a tensor seen as [outer, size, inner]. Of equal ones the first wins.
#include <bit>

#include "cpu/step.h"
#include "mil/ops/reduction.h"

namespace coreml_ep::cpu {
namespace {

using mil::AxisSplit;

// An integer that sorts as the element does. The two zeros are equal, and NaN is above infinity.
int64_t sort_key(int64_t x) { return x; }
int64_t sort_key(int32_t x) { return x; }
int64_t sort_key(float x) {
  const auto bits = std::bit_cast<int32_t>(x);
  const int32_t magnitude = bits & INT32_MAX, sign = bits >> 31;
  return x != x ? INT32_MAX : (magnitude ^ sign) - sign;
}

// A key, where less is better, and a position.
using Candidate = std::pair<int64_t, int32_t>;

// The best k candidates so far. A few are kept in order; more gather in the pool, which is cut down to k
// whenever it is full.
class Shortlist {
 public:
  static constexpr int64_t kFew = 32;

  // The pool starts with k candidates.
  Shortlist(std::span<Candidate> pool, int64_t k)
      : first_(pool.data()), last_(first_ + k), end_(first_ + pool.size()), k_(k) {
    k <= kFew ? sort() : cut();
  }

  // Whatever is not better than this one cannot be among the best.
  const Candidate& bar() const { return first_[k_ - 1]; }

  // Takes one that is better than the bar, and comes later in the lane than all others.
  void add(const Candidate& candidate) {
    if (k_ > kFew) {
      *last_++ = candidate;
      if (last_ == end_) cut();
      return;
    }
    Candidate* place = last_ - 1;
    for (; place != first_ && candidate.first < place[-1].first; --place) *place = place[-1];
    *place = candidate;
  }

  // Leaves the best at the front of the pool, in order.
  void finish() {
    if (k_ <= kFew) return;
    cut();
    sort();
  }

 private:
  void sort() { std::sort(first_, last_); }
  void cut() {
    std::nth_element(first_, first_ + k_ - 1, last_);
    last_ = first_ + k_;
  }

  Candidate *first_, *last_, *end_;
  int64_t k_;
};

template <class T, bool kAscending>
void select_best(const T* x, const AxisSplit& split, int64_t k, std::span<Candidate> pool) {
  constexpr int64_t kBlock = 16;
  const int64_t size = split.size, inner = split.inner;
  const auto candidate = [&](int64_t n) {
    return Candidate(sort_key(x[n * inner]) ^ (kAscending ? 0 : -1), n);
  };
  for (int64_t n = 0; n < k; ++n) pool[n] = candidate(n);
  Shortlist best(pool, k);
  T bar = x[best.bar().second * inner];
  // A quick test, which leaves NaN to the keys. Over a block it vectorises.
  const auto loses = [&](T value) { return kAscending ? value >= bar : value <= bar; };
  for (int64_t begin = k; begin < size; begin += kBlock) {
    if (inner == 1 && begin + kBlock <= size) {
      int32_t all_lose = -1;
      for (int64_t i = 0; i < kBlock; ++i) all_lose &= loses(x[begin + i]) ? -1 : 0;
      if (all_lose) continue;
    }
    for (int64_t n = begin; n < std::min(begin + kBlock, size); ++n) {
      if (loses(x[n * inner]) || candidate(n).first >= best.bar().first) continue;
      best.add(candidate(n));
      bar = x[best.bar().second * inner];
    }
  }
  best.finish();
}

template <class T>
Step topk_of(const Op& op) {
  const AxisSplit split = mil::split_at(op[0].shape(), op.integer("axis"));
  const int64_t k = op.integer("k");
  const auto select = op.flag("ascending") ? select_best<T, true> : select_best<T, false>;
  const size_t pool_size = std::min(split.size, 2 * k + 16);
  const int64_t lanes = split.outer * split.inner, lane_cost = 8 * split.size + 200 * k;
  const auto run = [=](const Call& call) {
    call.threads.for_ranges(lanes, lane_cost, [&](int64_t begin, int64_t end) {
      const std::span pool(reinterpret_cast<Candidate*>(thread_scratch(pool_size * sizeof(Candidate))),
                           pool_size);
      for (int64_t lane = begin; lane < end; ++lane) {
        const int64_t outer = lane / split.inner, i = lane % split.inner;
        const T* x = call.in<T>(0) + outer * split.size * split.inner + i;
        select(x, split, k, pool);
        for (int64_t n = 0; n < k; ++n) {
          const int64_t at = (outer * k + n) * split.inner + i;
          call.out<T>(0)[at] = x[pool[n].second * split.inner];
          call.out<int32_t>(1)[at] = pool[n].second;
        }
      }
    });
  };
  return {.run = run, .flops = lanes > 1 ? lanes * lane_cost : 0};
}

Step topk(const Op& op) {
  const DType type = op[0].dtype();
  if (type == DType::fp32) return topk_of<float>(op);
  return type == DType::int32 ? topk_of<int32_t>(op) : topk_of<int64_t>(op);
}

const Steps kSteps{{&mil::topk, topk}};

}  // namespace
}  // namespace coreml_ep::cpu
