#include "cpu/kernels/reduction.h"

#include "cpu/kernels/functions.h"
#include "cpu/kernels/unroll.h"

namespace coreml_ep::cpu {
namespace {

// Long sums are taken in blocks of this many vectors, so that their error does not grow with the length.
constexpr int64_t kBlock = 128;

struct Sum {
  static constexpr float kStart = 0;
  static Vec join(Vec a, Vec b) { return a + b; }
  static float across(Vec v) { return hn::ReduceSum(kF, v); }
};

struct Product {
  static constexpr float kStart = 1;
  static Vec join(Vec a, Vec b) { return a * b; }
  static float across(Vec v) {
    float lanes[kLanes], result = 1;
    store(v, lanes);
    for (const float lane : lanes) result *= lane;
    return result;
  }
};

struct Max {
  static constexpr float kStart = -kInfinity;
  static Vec join(Vec a, Vec b) { return maximum(a, b); }
  static float across(Vec v) { return hn::AllFalse(kF, hn::IsNaN(v)) ? hn::ReduceMax(kF, v) : kNan; }
};

struct Min {
  static constexpr float kStart = kInfinity;
  static Vec join(Vec a, Vec b) { return minimum(a, b); }
  static float across(Vec v) { return -Max::across(hn::Neg(v)); }
};

// Joins term(offset, count) over a row. Four accumulators hide the latency of the join.
template <class How, class Term>
HWY_INLINE float fold_row(int64_t size, const Term& term) {
  const Vec start = splat(How::kStart);
  Vec total = start;
  int64_t i = 0;
  while (i + 4 * kLanes <= size) {
    Vec a = start, b = start, c = start, d = start;
    for (const int64_t end = HWY_MIN(size, i + 4 * kLanes * kBlock); i + 4 * kLanes <= end; i += 4 * kLanes) {
      a = How::join(a, term(i, kLanes));
      b = How::join(b, term(i + kLanes, kLanes));
      c = How::join(c, term(i + 2 * kLanes, kLanes));
      d = How::join(d, term(i + 3 * kLanes, kLanes));
    }
    total = How::join(total, How::join(How::join(a, b), How::join(c, d)));
  }
  for (; i + kLanes <= size; i += kLanes) total = How::join(total, term(i, kLanes));
  if (i < size) total = How::join(total, hn::IfThenElse(hn::FirstN(kF, size - i), term(i, size - i), start));
  return How::across(total);
}

template <class Body>
HWY_INLINE void for_kind(Reduction kind, const Body& body) {
  if (kind == Reduction::product) return body(Product{});
  if (kind == Reduction::max) return body(Max{});
  if (kind == Reduction::min) return body(Min{});
  body(Sum{});
}

void reduce_rows(Reduction kind, const float* x, float* out, int64_t rows, int64_t size) {
  const float divisor = kind == Reduction::mean ? static_cast<float>(size) : 1;
  for_kind(kind, [&]<class How>(How) {
    for (int64_t row = 0; row < rows; ++row, x += size) {
      out[row] = fold_row<How>(size, [&](int64_t i, int64_t n) { return load(x + i, n); }) / divisor;
    }
  });
}

void reduce_columns(Reduction kind, const float* x, int64_t stride, float* out, int64_t rows,
                    int64_t columns) {
  const Vec divisor = splat(kind == Reduction::mean ? static_cast<float>(rows) : 1);
  for_kind(kind, [&]<class How>(How) {
    for_vectors(columns, [&](int64_t i, int64_t n) { store(splat(How::kStart), out + i, n); });
    for (int64_t first = 0; first < rows; first += kBlock) {
      const int64_t end = HWY_MIN(rows, first + kBlock);
      for_vectors(columns, [&](int64_t i, int64_t n) {
        Vec even = splat(How::kStart), odd = even;
        int64_t row = first;
        for (; row + 2 <= end; row += 2) {
          even = How::join(even, load(x + row * stride + i, n));
          odd = How::join(odd, load(x + (row + 1) * stride + i, n));
        }
        if (row < end) even = How::join(even, load(x + row * stride + i, n));
        store(How::join(load(out + i, n), How::join(even, odd)), out + i, n);
      });
    }
  });
  for_vectors(columns, [&](int64_t i, int64_t n) { store(load(out + i, n) / divisor, out + i, n); });
}

// A NaN need not win here: it reaches every result through the sum.
struct Peak : Max {
  static Vec join(Vec a, Vec b) { return hn::Max(a, b); }
  static float across(Vec v) { return hn::ReduceMax(kF, v); }
};

void find_in_rows(bool least, const float* x, int32_t* out, int64_t rows, int64_t size) {
  const Vec flip = splat(least ? -0.0F : 0.0F);
  for (int64_t row = 0; row < rows; ++row, x += size) {
    const auto number = [&](int64_t i, int64_t n) COREML_EP_INLINE {
      const Vec value = hn::Xor(load(x + i, n), flip);
      return hn::IfThenElse(hn::IsNaN(value), splat(-kInfinity), value);
    };
    const Vec peak = splat(fold_row<Peak>(size, number));
    out[row] = 0;
    // The peak is in the row, so it is met before the zeros that fill the last vector.
    for (int64_t i = 0; i < size && !__builtin_isnan(x[0]); i += kLanes) {
      const int64_t lane = hn::FindFirstTrue(kF, number(i, size - i) == peak);
      if (lane < 0) continue;
      out[row] = static_cast<int32_t>(i + lane);
      break;
    }
  }
}

void softmax_rows(const float* x, float* out, int64_t rows, int64_t size) {
  for (int64_t row = 0; row < rows; ++row, x += size, out += size) {
    const Vec peak = splat(fold_row<Peak>(size, [&](int64_t i, int64_t n) { return load(x + i, n); }));
    const Vec scale = splat(1 / fold_row<Sum>(size, [&](int64_t i, int64_t n) {
                              const Vec power = exp_nonpositive(load(x + i, n) - peak);
                              store(power, out + i, n);
                              return power;
                            }));
    for_vectors(size, [&](int64_t i, int64_t n) { store(load(out + i, n) * scale, out + i, n); });
  }
}

void softmax_columns(const float* x, float* out, int64_t stride, int64_t rows, int64_t columns) {
  for_vectors(columns, [&](int64_t i, int64_t n) {
    const int64_t end = rows * stride;
    Vec peak = splat(-kInfinity), total = splat(0);
    for (int64_t at = i; at < end; at += stride) peak = hn::Max(peak, load(x + at, n));
    for (int64_t at = i; at < end; at += stride) {
      const Vec power = exp_nonpositive(load(x + at, n) - peak);
      store(power, out + at, n);
      total = total + power;
    }
    const Vec scale = splat(1) / total;
    for (int64_t at = i; at < end; at += stride) store(load(out + at, n) * scale, out + at, n);
  });
}

void normalise_rows(const Normalisation& how, const float* x, float* out, int64_t rows, int64_t size) {
  const float count = static_cast<float>(size), *gamma = how.gamma, *beta = how.beta;
  for (int64_t row = 0; row < rows; ++row, x += size, out += size) {
    const Vec mean = splat(
        how.centre ? fold_row<Sum>(size, [&](int64_t i, int64_t n) { return load(x + i, n); }) / count : 0);
    const float squares = fold_row<Sum>(size, [&](int64_t i, int64_t n) {
      const Vec centred = load(x + i, n) - mean;
      return centred * centred;
    });
    // Far from 0 the mean's own rounding shows in the result, so a further pass measures it.
    const bool far = hn::GetLane(mean) * hn::GetLane(mean) * count > 256 * squares;
    const float rest =
        far ? fold_row<Sum>(size, [&](int64_t i, int64_t n) { return load(x + i, n) - mean; }) / count : 0;
    const float variance = squares / count - rest * rest;
    const Vec scale = splat(1 / __builtin_sqrtf((variance < 0 ? 0 : variance) + how.epsilon));
    for_vectors(size, [&](int64_t i, int64_t n) {
      Vec y = (load(x + i, n) - mean - splat(rest)) * scale;
      if (gamma) y = y * load(gamma + i, n);
      if (beta) y = y + load(beta + i, n);
      store(y, out + i, n);
    });
  }
}

}  // namespace

template <>
const ReductionKernels& table_for<ReductionKernels, kIsa>() {
  static constexpr ReductionKernels kTable{reduce_rows,  reduce_columns,  find_in_rows,
                                           softmax_rows, softmax_columns, normalise_rows};
  return kTable;
}

}  // namespace coreml_ep::cpu
