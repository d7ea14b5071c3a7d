// Kernels for matmul and linear. A constant right operand is packed once, a computed one on every run.
#include "cpu/fused.h"
#include "cpu/strided.h"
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

Step float_product(const Op& op, const Products& p) {
  constexpr int64_t kSmallFloats = 64 << 10;  // a right operand that a thread packs for itself, in its cache
  const int64_t size = packed_size(p.k, p.n), y_stride = p.transpose_y ? p.k : p.n;
  const PackedWeight weight =
      op[1].constant() ? pack_constant(op[1].constant(), p.transpose_y, p.k, p.n) : nullptr;
  const EpilogueOf epilogue_of(op);
  // The scratch holds the packed right operand, then the left one if it has to be turned.
  const int64_t right_floats = weight ? 0 : size, left_floats = p.transpose_x ? op[0].count() : 0;
  std::optional<StridedCopy> turn;
  if (left_floats > 0) {
    turn.emplace(sizeof(float), Shape{left_floats / (p.m * p.k), p.m, p.k},
                 StridedCopy::View{0, {p.m * p.k, 1, p.m}}, StridedCopy::View{0, {p.m * p.k, p.k, 1}});
  }

  Step step;
  step.run = [=](const Call& call) {
    const Epilogue epilogue = epilogue_of(call, p.n);
    const float* left = call.in(0);
    auto* scratch = reinterpret_cast<float*>(call.scratch);
    if (turn) {
      turn->run(left, scratch + right_floats, call.threads);
      left = scratch + right_floats;
    }
    const auto run = [&](int64_t begin, int64_t end, float* buffer, const Threads& threads) {
      for (int64_t i = begin, held = -1; i < end; ++i) {
        const int64_t right = p.matrix(p.y_strides, i);
        if (!weight && right != held) {
          pack(call.in(1) + right * p.k * p.n, y_stride, p.transpose_y, p.k, p.n, buffer, threads);
          held = right;
        }
        multiply({.m = p.m,
                  .n = p.n,
                  .k = p.k,
                  .a = left + p.matrix(p.x_strides, i) * p.m * p.k,
                  .a_stride = p.k,
                  .b = weight ? weight.get() + right * size : buffer,
                  .c = call.out() + i * p.m * p.n,
                  .c_stride = p.n,
                  .epilogue = epilogue.at(i * p.m, 0),
                  .streamed = weight || size > kSmallFloats},
                 threads);
      }
    };
    const int threads = call.threads.count();
    if (size > kSmallFloats || (p.count % threads != 0 && p.count < 4 * threads)) {
      return run(0, p.count, scratch, call.threads);
    }
    call.threads.for_ranges(p.count, (p.m + 4) * size / 2, [&](int64_t begin, int64_t end) {
      run(begin, end, weight ? nullptr : reinterpret_cast<float*>(thread_scratch(size * sizeof(float))), {});
    });
  };
  step.scratch_bytes = (right_floats + left_floats) * sizeof(float);
  step.packed = weight ? 1U << kWeight : 0;
  step.overwrite = epilogue_of.overwrite();
  step.flops = 2 * p.count * p.m * p.n * p.k;
  return step;
}

Step matmul(const Op& op) {
  const Products products(op, op.flag("transpose_x"), op.flag("transpose_y"));
  if (op[0].dtype() == DType::int32) return integer_product<uint32_t>(products);
  if (op[0].dtype() == DType::int64) return integer_product<uint64_t>(products);
  return float_product(op, products);
}

Step linear(const Op& op) { return float_product(op, Products(op, false, true)); }

const Kernels kKernels{{&mil::matmul, matmul}, {&fused_matmul, matmul}, {&mil::linear, linear}};

}  // namespace
}  // namespace coreml_ep::cpu
