// Kernels for matmul and linear. A constant right operand is packed once, a computed one on every run
// unless too few rows use it.
#include <utility>

#include "cpu/ops/fused.h"
#include "cpu/steps/matmul/thin.h"
#include "cpu/steps/tensor/strided.h"
#include "mil/ops/linear.h"

namespace coreml_ep::cpu {
namespace {

// A batch of [m, k] · [k, n] products whose operands broadcast.
struct Products {
  int64_t m, n, k, count, right_count;
  bool transpose_x, transpose_y;
  Shape batch, x_strides, y_strides;  // strides count matrices

  Products(const Op& op, bool transpose_x, bool transpose_y)
      : m(op[0].rank() == 1 ? 1 : op[0].dim(transpose_x ? -1 : -2)),
        n(op[1].dim(transpose_y ? -2 : -1)),
        k(op[0].dim(transpose_x ? -2 : -1)),
        transpose_x(transpose_x),
        transpose_y(transpose_y) {
    const auto leading = [](Value v) { return v.shape().first(std::max<int64_t>(v.rank() - 2, 0)); };
    const Shape x = leading(op[0]), y = leading(op[1]);
    right_count = mil::product(y);
    if (right_count == 1 && !transpose_x) {
      m *= mil::product(x);
    } else {
      batch = mil::broadcast(x, y);
      x_strides = broadcast_strides(x, batch);
      y_strides = broadcast_strides(y, batch);
    }
    count = mil::product(batch);
  }

  // Which matrix of an operand the product at `index` reads.
  int64_t matrix(const Shape& strides, int64_t index) const {
    int64_t offset = 0;
    for (size_t axis = batch.size(); axis-- > 0; index /= batch[axis])
      offset += index % batch[axis] * strides[axis];
    return offset;
  }
};

// T is unsigned, so that sums wrap.
template <class T>
Step integer_product(const Products& p) {
  return {[p](const Call& call) {
    call.threads.for_ranges(p.count * p.m, 8 * p.k * p.n, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const T* x = call.in<T>(0) + p.matrix(p.x_strides, row / p.m) * p.m * p.k;
        const T* y = call.in<T>(1) + p.matrix(p.y_strides, row / p.m) * p.k * p.n;
        const int64_t i = row % p.m, n = p.n, k = p.k;
        T* __restrict sums = call.out<T>() + row * n;
        std::fill_n(sums, n, 0);
        for (int64_t l = 0; l < k; ++l) {
          const T factor = x[p.transpose_x ? l * p.m + i : i * k + l];
          if (p.transpose_y) {
            for (int64_t j = 0; j < n; ++j) sums[j] += factor * y[j * k + l];
          } else {
            for (int64_t j = 0; j < n; ++j) sums[j] += factor * y[l * n + j];
          }
        }
      }
    });
  }};
}

// Packing would cost more than a few rows gain from it, so only the columns beyond whole vectors are packed.
void multiply_in_place(Gemm gemm, const Threads& threads) {
  const int64_t panels = gemm.n / panel_width(), whole = panels * panel_width();
  Gemm rest = gemm;
  gemm.b_stride = gemm.n;
  gemm.n = whole;
  const int64_t tasks = std::min<int64_t>(panels, std::max<int64_t>(threads.count(), panels / 64));
  threads.for_each(tasks, [&](int64_t i) {
    const int64_t begin = panels * i / tasks * panel_width(), end = panels * (i + 1) / tasks * panel_width();
    multiply(gemm, {0, gemm.m, begin, end - begin});
  });
  if (rest.n == whole) return;
  rest.n -= whole;
  auto* packed = reinterpret_cast<float*>(thread_scratch(packed_size(rest.k, rest.n) * sizeof(float)));
  pack(rest.b + whole, gemm.b_stride, false, rest.k, rest.n, packed);
  rest.b = packed;
  rest.c += whole;
  rest.epilogue = rest.epilogue.at(0, whole);
  multiply(rest);
}

class FloatProducts {
 public:
  FloatProducts(const Op& op, const Products& p) : p_(p), epilogue_(op), size_(packed_size(p.k, p.n)) {
    const mil::ConstantRef& constant = op[1].constant();
    if (p.n <= kFewColumns && (constant || p.m >= kManyRows)) fold_ = fold_for(p.k, p.n);
    if (constant) weight_ = layout(p.right_count).pack(constant);
    in_place_ =
        !constant && !p.transpose_y && p.m <= kFewRows && p.n >= panel_width() && size_ > kSmallFloats / 8;
    right_floats_ = weight_ || in_place_ ? 0 : size_;
    if (!p.transpose_x || p.k == 0) return;
    left_floats_ = op[0].count();
    turn_.emplace(sizeof(float), Shape{left_floats_ / (p.m * p.k), p.m, p.k},
                  StridedCopy::View{0, {p.m * p.k, 1, p.m}}, StridedCopy::View{0, {p.m * p.k, p.k, 1}});
  }

  Step step() const {
    return {.run = *this,
            .scratch_bytes = (right_floats_ + left_floats_) * sizeof(float),
            .packed = weight_ ? 1U << kWeight : 0,
            .overwrite = epilogue_.overwrite(),
            .flops = 2 * p_.count * p_.m * p_.n * p_.k};
  }

  // Threads take whole products if these are small and share out evenly, and else parts of each.
  void operator()(const Call& call) const {
    auto* scratch = reinterpret_cast<float*>(call.scratch);
    if (turn_) turn_->run(call.in(0), scratch + right_floats_, call.threads);
    const float* left = turn_ ? scratch + right_floats_ : call.in(0);
    const int threads = call.threads.count();
    if ((size_ > kSmallFloats && !in_place_) || (p_.count % threads != 0 && p_.count < 4 * threads)) {
      return run(call, left, 0, p_.count, scratch, call.threads);
    }
    call.threads.for_ranges(p_.count, (p_.m + 4) * size_ / 2, [&](int64_t begin, int64_t end) {
      run(call, left, begin, end, reinterpret_cast<float*>(thread_scratch(right_floats_ * sizeof(float))),
          {});
    });
  }

 private:
  static constexpr int64_t kSmallFloats =
      64 << 10;  // a right operand that a thread packs for itself, in its cache
  static constexpr int64_t kFewRows = 12, kManyRows = 64, kFewColumns = 8;

  FilterLayout layout(int64_t matrices) const { return {matrices, 1, p_.k, p_.n, fold_, p_.transpose_y}; }

  void run(const Call& call, const float* left, int64_t begin, int64_t end, float* buffer,
           const Threads& threads) const {
    const Epilogue epilogue = epilogue_(call, p_.n);
    Gemm gemm{.m = p_.m,
              .n = p_.n,
              .k = p_.k,
              .a_stride = p_.k,
              .c_stride = p_.n,
              .fold = fold_,
              .streamed = weight_ || right_floats_ > kSmallFloats};
    for (int64_t i = begin, held = -1; i < end; ++i) {
      const int64_t right = p_.matrix(p_.y_strides, i);
      const float* y = weight_ ? weight_.get() + right * size_ : call.in(1) + right * p_.k * p_.n;
      if (right_floats_ > 0 && std::exchange(held, right) != right) {
        fold_ > 1 ? layout(1).pack(y, buffer)
                  : pack(y, p_.transpose_y ? p_.k : p_.n, p_.transpose_y, p_.k, p_.n, buffer, threads);
      }
      gemm.a = left + p_.matrix(p_.x_strides, i) * p_.m * p_.k;
      gemm.b = right_floats_ > 0 ? buffer : y;
      gemm.c = call.out() + i * p_.m * p_.n;
      gemm.epilogue = epilogue.at(i * p_.m, 0);
      in_place_ ? multiply_in_place(gemm, threads) : multiply(gemm, threads);
    }
  }

  Products p_;
  EpilogueOf epilogue_;
  int64_t size_, fold_ = 1;
  PackedWeight weight_;
  bool in_place_ = false;
  // The scratch holds the packed right operand, then the left one if it has to be turned.
  int64_t right_floats_ = 0, left_floats_ = 0;
  std::optional<StridedCopy> turn_;
};

Step matmul(const Op& op) {
  const Products products(op, op.flag("transpose_x"), op.flag("transpose_y"));
  if (op[0].dtype() == DType::int32) return integer_product<uint32_t>(products);
  if (op[0].dtype() == DType::int64) return integer_product<uint64_t>(products);
  return FloatProducts(op, products).step();
}

Step linear(const Op& op) { return FloatProducts(op, Products(op, false, true)).step(); }

const Steps kSteps{{&mil::matmul, matmul}, {&fused_matmul, matmul}, {&mil::linear, linear}};

}  // namespace
}  // namespace coreml_ep::cpu
