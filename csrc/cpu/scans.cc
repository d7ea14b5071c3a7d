// Kernels that walk along one axis in order: running sums, the position of an extreme, and the best k.
// A tensor is seen as [outer, size, inner], and a lane is one line of it along the axis.
#include <bit>

#include "cpu/step.h"
#include "mil/ops/reduction.h"

namespace coreml_ep::cpu {
namespace {

using mil::AxisSplit;

// Adjacent lanes walk together, so that memory is read in runs and their state stays in the first cache.
constexpr int64_t kLanes = 256;

// Calls walk(outer, first lane, lanes) for every group of adjacent lanes.
template <class Walk>
void for_lane_groups(const Call& call, const AxisSplit& split, const Walk& walk) {
  const int64_t groups = mil::ceil_div(split.inner, kLanes);
  const int64_t cost = 4 * split.size * std::min(split.inner, kLanes);
  call.threads.for_ranges(split.outer * groups, cost, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t first = i % groups * kLanes;
      walk(i / groups, first, std::min(kLanes, split.inner - first));
    }
  });
}

AxisSplit split_of(const Op& op) { return mil::split_at(op[0].shape(), op.integer("axis")); }

template <class T>
void running_sum(const T* x, T* y, int64_t size, int64_t step, int64_t lanes, bool exclusive) {
  if (exclusive) {
    std::fill_n(y, lanes, T{0});
    if (--size == 0) return;
    y += step;
  }
  if (lanes == 1) {
    T total = 0;
    for (int64_t n = 0; n < size; ++n) y[n * step] = total += x[n * step];
    return;
  }
  std::copy_n(x, lanes, y);
  for (int64_t n = 1; n < size; ++n) {
    for (int64_t i = n * step; i < n * step + lanes; ++i) y[i] = y[i - step] + x[i];
  }
}

template <class T>
Step cumsum_of(const Op& op) {
  const AxisSplit split = split_of(op);
  const bool exclusive = op.flag("exclusive"), reverse = op.flag("reverse");
  return {[=](const Call& call) {
    for_lane_groups(call, split, [&](int64_t outer, int64_t first, int64_t lanes) {
      const int64_t start = (outer * split.size + (reverse ? split.size - 1 : 0)) * split.inner + first;
      running_sum(call.in<T>(0) + start, call.out<T>() + start, split.size,
                  reverse ? -split.inner : split.inner, lanes, exclusive);
    });
  }};
}

// Integers are summed as unsigned ones, which wrap.
Step cumsum(const Op& op) {
  const DType type = op[0].dtype();
  if (type == DType::fp32) return cumsum_of<float>(op);
  return type == DType::int32 ? cumsum_of<uint32_t>(op) : cumsum_of<uint64_t>(op);
}

// Blocks of a contiguous lane are searched for a better element without branches, which vectorises.
template <class T, class Better>
int32_t best_position(const T* x, int64_t size) {
  constexpr int64_t kBlock = 32;
  int64_t position = 0;
  T best = x[0];
  for (int64_t begin = 0; begin < size; begin += kBlock) {
    if (begin + kBlock <= size) {
      int32_t improves = 0;
      for (int64_t i = 0; i < kBlock; ++i) improves |= Better()(x[begin + i], best) ? -1 : 0;
      if (!improves) continue;
    }
    for (int64_t i = begin; i < std::min(size, begin + kBlock); ++i) {
      position = Better()(x[i], best) ? i : position;
      best = Better()(x[i], best) ? x[i] : best;
    }
  }
  return static_cast<int32_t>(position);
}

template <class T, class Better>
void best_positions(const T* x, int32_t* out, const AxisSplit& split, int64_t lanes) {
  constexpr int64_t kBlock = 8;
  T best[kLanes];
  int32_t position[kLanes];
  std::copy_n(x, lanes, best);
  std::fill_n(position, lanes, 0);
  for (int32_t n = 1; n < split.size; ++n) {
    const T* row = x + n * split.inner;
    const auto visit = [&](int64_t i) {
      const int32_t improves = Better()(row[i], best[i]) ? -1 : 0;
      position[i] = (n & improves) | (position[i] & ~improves);
      best[i] = Better()(row[i], best[i]) ? row[i] : best[i];
    };
    int64_t i = 0;
    for (; i + kBlock <= lanes; i += kBlock) {
      for (int64_t j = 0; j < kBlock; ++j) visit(i + j);
    }
    for (; i < lanes; ++i) visit(i);
  }
  std::copy_n(position, lanes, out);
}

template <class T, class Better>
Step arg_extreme_of(const Op& op) {
  const AxisSplit split = split_of(op);
  if (split.size == 0) fail("an empty axis has no extreme element");
  return {[=](const Call& call) {
    for_lane_groups(call, split, [&](int64_t outer, int64_t first, int64_t lanes) {
      const T* x = call.in<T>(0) + outer * split.size * split.inner + first;
      int32_t* out = call.out<int32_t>() + outer * split.inner + first;
      if (split.inner == 1) {
        *out = best_position<T, Better>(x, split.size);
      } else {
        best_positions<T, Better>(x, out, split, lanes);
      }
    });
  }};
}

template <class Better>
Step arg_extreme(const Op& op) {
  const DType type = op[0].dtype();
  if (type == DType::fp32) return arg_extreme_of<float, Better>(op);
  return type == DType::int32 ? arg_extreme_of<int32_t, Better>(op) : arg_extreme_of<int64_t, Better>(op);
}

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

// Leaves the best k of a lane, sorted, at the front of `pool`. Whenever the pool is full it is cut down to
// k, and the worst of those turns away most later elements with one comparison.
template <class T>
void select_best(const T* x, const AxisSplit& split, int64_t k, int64_t flip, std::span<Candidate> pool) {
  const int64_t size = split.size, inner = split.inner;
  Candidate* const first = pool.data();
  Candidate* last = first;
  int32_t n = 0;
  for (; n < std::ssize(pool); ++n) *last++ = {sort_key(x[n * inner]) ^ flip, n};
  while (true) {
    std::nth_element(first, first + k - 1, last);
    if (n == size) break;
    last = first + k;
    for (const int64_t worst = first[k - 1].first; n < size && last != first + pool.size(); ++n) {
      const int64_t key = sort_key(x[n * inner]) ^ flip;
      if (key < worst) *last++ = {key, n};
    }
  }
  std::sort(first, first + k);
}

template <class T>
Step topk_of(const Op& op) {
  const AxisSplit split = split_of(op);
  const int64_t k = op.integer("k"), flip = op.flag("ascending") ? 0 : -1;
  const size_t pool_size = std::min(split.size, 2 * k + 16);
  return {[=](const Call& call) {
    call.threads.for_ranges(
        split.outer * split.inner, 8 * split.size + 200 * k, [&](int64_t begin, int64_t end) {
          const std::span pool(reinterpret_cast<Candidate*>(thread_scratch(pool_size * sizeof(Candidate))),
                               pool_size);
          for (int64_t lane = begin; lane < end; ++lane) {
            const int64_t outer = lane / split.inner, i = lane % split.inner;
            const T* x = call.in<T>(0) + outer * split.size * split.inner + i;
            select_best(x, split, k, flip, pool);
            for (int64_t n = 0; n < k; ++n) {
              const int64_t at = (outer * k + n) * split.inner + i;
              call.out<T>(0)[at] = x[pool[n].second * split.inner];
              call.out<int32_t>(1)[at] = pool[n].second;
            }
          }
        });
  }};
}

Step topk(const Op& op) {
  const DType type = op[0].dtype();
  if (type == DType::fp32) return topk_of<float>(op);
  return type == DType::int32 ? topk_of<int32_t>(op) : topk_of<int64_t>(op);
}

const Kernels kKernels{
    {&mil::cumsum, cumsum},
    {&mil::reduce_argmax, arg_extreme<std::greater<>>},
    {&mil::reduce_argmin, arg_extreme<std::less<>>},
    {&mil::topk, topk},
};

}  // namespace
}  // namespace coreml_ep::cpu
