// Kernels for matmul and linear. A constant right operand is packed once, a computed one on every run.
#include "cpu/fused.h"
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
      x_strides = strides_in_batch(x);
      y_strides = strides_in_batch(y);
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

 private:
  Shape strides_in_batch(const Shape& shape) const {
    Shape strides(batch.size() - shape.size(), 0);
    const Ints dense = mil::strides_of(shape);
    for (size_t axis = 0; axis < shape.size(); ++axis) strides.push_back(shape[axis] == 1 ? 0 : dense[axis]);
    return strides;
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
        for (int64_t i = row % p.m, j = 0; j < p.n; ++j) {
          T sum = 0;
          for (int64_t l = 0; l < p.k; ++l) {
            sum +=
                x[p.transpose_x ? l * p.m + i : i * p.k + l] * y[p.transpose_y ? j * p.k + l : l * p.n + j];
          }
          call.out<T>()[row * p.n + j] = sum;
        }
      }
    });
  }};
}

// Product `index`, given its packed right operand. A transposed left operand is read as taps of one float.
Gemm product_at(const Products& p, const Call& call, const Epilogue& epilogue, std::span<const int64_t> taps,
                int64_t index, const float* b) {
  return {.m = p.m,
          .n = p.n,
          .k = p.k,
          .a = call.in(0) + p.matrix(p.x_strides, index) * p.m * p.k,
          .a_stride = p.transpose_x ? 1 : p.k,
          .b = b,
          .c = call.out() + index * p.m * p.n,
          .c_stride = p.n,
          .epilogue = epilogue.at(index * p.m, 0),
          .taps = taps};
}

Step float_product(const Op& op, const Products& p) {
  constexpr int64_t kSmallFloats = 64 << 10;  // a right operand that a thread packs for itself, in its cache
  const int64_t size = packed_size(p.k, p.n), y_stride = p.transpose_y ? p.k : p.n;
  const PackedWeight weight =
      op[1].constant() ? pack_constant(op[1].constant(), p.transpose_y, p.k, p.n) : nullptr;
  const EpilogueOf epilogue_of(op);
  std::vector<int64_t> taps(p.transpose_x ? p.k : 0);
  for (size_t i = 0; i < taps.size(); ++i) taps[i] = static_cast<int64_t>(i) * p.m;

  Step step;
  step.run = [=](const Call& call) {
    const Epilogue epilogue = epilogue_of(call, p.n);
    const auto run = [&](int64_t begin, int64_t end, float* buffer, const Threads& threads) {
      for (int64_t i = begin, held = -1; i < end; ++i) {
        const int64_t right = p.matrix(p.y_strides, i);
        if (!weight && right != held) {
          pack(call.in(1) + right * p.k * p.n, y_stride, p.transpose_y, p.k, p.n, buffer, threads);
          held = right;
        }
        Gemm gemm = product_at(p, call, epilogue, taps, i, weight ? weight.get() + right * size : buffer);
        gemm.streamed = weight || size > kSmallFloats;
        multiply(gemm, threads);
      }
    };
    const int threads = call.threads.count();
    if (size > kSmallFloats || (p.count % threads != 0 && p.count < 4 * threads)) {
      return run(0, p.count, reinterpret_cast<float*>(call.scratch), call.threads);
    }
    call.threads.for_ranges(p.count, (p.m + 4) * size / 2, [&](int64_t begin, int64_t end) {
      run(begin, end, weight ? nullptr : reinterpret_cast<float*>(thread_scratch(size * sizeof(float))), {});
    });
  };
  step.scratch_bytes = weight ? 0 : size * sizeof(float);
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
