// The engines for matmul and linear. A constant right operand is packed once, and a computed one on every run
// unless too few rows use it.
#include <utility>

#include "cpu/steps/matmul/engine.h"
#include "cpu/steps/tensor/strided.h"

namespace coreml_ep::cpu {
namespace {

// A batch of [m, k] · [k, n] products whose operands broadcast.
struct Batch {
  int64_t m, n, k, count, right_count;
  bool transpose_x, transpose_y;
  Shape batch, x_strides, y_strides;  // strides count matrices

  explicit Batch(const Product& p)
      : m(p.x.rank() == 1 ? 1 : p.x.dim(p.params.transpose_x ? -1 : -2)),
        n(p.columns()),
        k(p.depth()),
        transpose_x(p.params.transpose_x),
        transpose_y(p.params.transpose_weight) {
    const auto leading = [](Value v) { return v.shape().first(std::max<int64_t>(v.rank() - 2, 0)); };
    const Shape x = leading(p.x), y = leading(p.weight);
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
struct IntegerMatmul final : Engine {
  const Batch p;

  explicit IntegerMatmul(const Product& product) : Engine(product), p(product) {}
  size_t scratch_bytes() const override { return 0; }

  void run(const Call& call) const override {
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
  }
};

// Packing would cost more than a few rows gain from it, so only the columns beyond whole panels are packed.
void multiply_in_place(Gemm gemm, const Threads& threads) {
  const int64_t panels = gemm.n / panel_width(), whole = panels * panel_width();
  Gemm rest = gemm;
  gemm.b_stride = gemm.n;
  gemm.n = whole;
  const int64_t tasks = std::min<int64_t>(panels, std::max<int64_t>(threads.count(), panels / 64));
  const Blocking blocks{.rows = gemm.m, .columns = whole, .column_blocks = tasks};
  blocks.for_each(threads, [&](const Block& block) { multiply(gemm, block); });
  if (rest.n == whole) return;
  rest.n -= whole;
  auto* packed = reinterpret_cast<float*>(thread_scratch(packed_size(rest.k, rest.n) * sizeof(float)));
  pack_panels(rest.b + whole, gemm.b_stride, /*transposed=*/false, rest.k, rest.n, packed);
  rest.b = packed;
  rest.c += whole;
  rest.epilogue = rest.epilogue.at(0, whole);
  multiply(rest);
}

class FloatMatmul final : public Engine {
 public:
  explicit FloatMatmul(const Product& product)
      : Engine(product), p_(product), size_(packed_size(p_.k, p_.n)) {
    const int64_t m = p_.m, n = p_.n, k = p_.k;
    if (n <= kFewColumns && (product.weight.constant() || m >= kManyRows)) fold_ = fold_for(k, n);
    pack_if_constant(product, layout(p_.right_count));
    in_place_ =
        !holds_weight() && !p_.transpose_y && m <= kFewRows && n >= panel_width() && size_ > kSmallFloats / 8;
    right_floats_ = holds_weight() || in_place_ ? 0 : size_;
    if (!p_.transpose_x || k == 0) return;
    left_floats_ = product.x.count();
    transpose_.emplace(sizeof(float), Shape{left_floats_ / (m * k), m, k},
                       StridedCopy::View{0, {m * k, 1, m}}, StridedCopy::View{0, {m * k, k, 1}});
  }

  size_t scratch_bytes() const override { return (right_floats_ + left_floats_) * sizeof(float); }

  // Threads take whole products if these are small and share out evenly, and else parts of each.
  void run(const Call& call) const override {
    auto* scratch = reinterpret_cast<float*>(call.scratch);
    if (transpose_) transpose_->run(call.in(kInput), scratch + right_floats_, call.threads);
    const float* left = transpose_ ? scratch + right_floats_ : call.in(kInput);
    const int threads = call.threads.count();
    if ((size_ > kSmallFloats && !in_place_) || (p_.count % threads != 0 && p_.count < 4 * threads)) {
      return run_range(call, left, 0, p_.count, scratch, call.threads);
    }
    call.threads.for_ranges(p_.count, (p_.m + 4) * size_ / 2, [&](int64_t begin, int64_t end) {
      auto* buffer = reinterpret_cast<float*>(thread_scratch(right_floats_ * sizeof(float)));
      run_range(call, left, begin, end, buffer, Threads());
    });
  }

 private:
  static constexpr int64_t kSmallFloats = 64 << 10;  // a right operand that one thread packs in its cache
  static constexpr int64_t kFewRows = 12, kManyRows = 64, kFewColumns = 8;

  FloatLayout layout(int64_t matrices) const {
    return {.matrices = matrices, .k = p_.k, .n = p_.n, .transposed = p_.transpose_y, .fold = fold_};
  }

  void run_range(const Call& call, const float* left, int64_t begin, int64_t end, float* buffer,
                 const Threads& threads) const {
    const Epilogue epilogue = epilogue_(call);
    Gemm gemm{.m = p_.m,
              .n = p_.n,
              .k = p_.k,
              .a_stride = p_.k,
              .c_stride = p_.n,
              .fold = fold_,
              .streamed = holds_weight() || right_floats_ > kSmallFloats};
    for (int64_t i = begin, held = -1; i < end; ++i) {
      const int64_t right = p_.matrix(p_.y_strides, i);
      const float* y =
          holds_weight() ? packed_weight() + right * size_ : call.in(kWeight) + right * p_.k * p_.n;
      if (right_floats_ > 0 && std::exchange(held, right) != right) layout(1).pack({y}, buffer, threads);
      gemm.a = left + p_.matrix(p_.x_strides, i) * p_.m * p_.k;
      gemm.b = right_floats_ > 0 ? buffer : y;
      gemm.c = call.out() + i * p_.m * p_.n;
      gemm.epilogue = epilogue.at(i * p_.m, 0);
      in_place_ ? multiply_in_place(gemm, threads) : multiply(gemm, threads);
    }
  }

  Batch p_;
  int64_t size_, fold_ = 1;
  bool in_place_ = false;
  // The scratch holds the packed right operand, then the left one if it has to be transposed.
  int64_t right_floats_ = 0, left_floats_ = 0;
  std::optional<StridedCopy> transpose_;
};

}  // namespace

std::unique_ptr<Engine> offer_matmul(const Product& product) {
  if (!product.is(fused_matmul)) return nullptr;
  if (product.x.dtype() == DType::int32) return std::make_unique<IntegerMatmul<uint32_t>>(product);
  if (product.x.dtype() == DType::int64) return std::make_unique<IntegerMatmul<uint64_t>>(product);
  return std::make_unique<FloatMatmul>(product);
}

}  // namespace coreml_ep::cpu
