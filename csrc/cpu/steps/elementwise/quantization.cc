// Steps that convert between floats and quantised integers.
#include <cmath>
#include <cstring>

#include "cpu/machine/isa.h"
#include "cpu/ops/quantized.h"
#include "mil/ops/quantized.h"
#include "mil/ops/tensor.h"

namespace coreml_ep::cpu {
namespace {

const QuantizationKernels& table() { return kernels<QuantizationKernels>(); }

DType dtype_or_any(Value value) { return value ? value.dtype() : DType::fp32; }

// Calls convert(how, first, count) for each run of elements that share a scale.
template <class Convert>
Step along_axis(const Op& op, DType quantized, const Convert& convert) {
  const int64_t count = op[0].count(), scales = op[1].count();
  const int64_t axis = scales > 1 ? mil::wrap_axis(op.integer("axis"), op[0].rank()) : 0;
  const int64_t run = scales > 1 ? mil::split_at(op[0].shape(), axis).inner : count;
  return {[=](const Call& call) {
    call.threads.for_ranges(count, 2, [&](int64_t begin, int64_t end) {
      for (int64_t first = begin, i = begin / run; first < end; first = ++i * run) {
        const auto zero_point = static_cast<int32_t>(element_of(call.inputs[2], quantized, i % scales));
        convert(call, {call.in(1)[i % scales], zero_point, quantized == DType::int8}, first,
                std::min(end, (i + 1) * run) - first);
      }
    });
  }};
}

Step quantize(const Op& op) {
  return along_axis(op, op.output().dtype(), [](const Call& call, const Affine& how, int64_t i, int64_t n) {
    table().quantize(how, call.in(0) + i, call.out<uint8_t>() + i, n);
  });
}

Step dequantize(const Op& op) {
  return along_axis(op, op[0].dtype(), [](const Call& call, const Affine& how, int64_t i, int64_t n) {
    table().dequantize(how, call.in<uint8_t>(0) + i, call.out() + i, n);
  });
}

// Both passes cut the tensor alike, so each thread finds its pieces still in its cache.
Step dynamic_quantize(const Op& op) {
  constexpr int64_t kMaxPieces = 64, kMinPiece = 8192;
  return {[count = op[0].count()](const Call& call) {
    const int64_t pieces = std::clamp<int64_t>(count / kMinPiece, 1,
                                               std::min<int64_t>(call.threads.count(), int64_t{kMaxPieces}));
    const auto start = [&](int64_t i) { return count * i / pieces; };
    Interval ranges[kMaxPieces];
    call.threads.for_each(pieces, [&](int64_t i) {
      ranges[i] = table().range(call.in(0) + start(i), start(i + 1) - start(i));
    });
    float low = 0, high = 0;
    for (int64_t i = 0; i < pieces; ++i) {
      low = std::min(low, ranges[i].low);
      high = std::max(high, ranges[i].high);
    }
    const float scale = low == high ? 1 : (high - low) / 255;
    // An infinite `low` gives NaN here, and then 255 as in ONNX Runtime.
    const float zero_point = std::nearbyint(std::fmax(std::fmin(-low / scale, 255.0F), 0.0F));
    const Affine how{scale, static_cast<int32_t>(zero_point)};
    call.threads.for_each(pieces, [&](int64_t i) {
      table().quantize(how, call.in(0) + start(i), call.out<uint8_t>() + start(i), start(i + 1) - start(i));
    });
    *call.out(1) = scale;
    *call.out<uint8_t>(2) = how.zero_point;
  }};
}

// Decodes a weight whose scales and offsets each divide it into equal blocks, one last axis at a time.
class Decoder {
 public:
  struct Parameter {
    size_t operand;
    Shape shape;  // of the data's rank
  };

  Decoder(const Op& op, const Parameter& scale, const Parameter& offset)
      : shape_(op[0].rank() > 0 ? op[0].shape() : Shape{1}),
        dtype_(op[0].dtype()),
        offset_dtype_(dtype_or_any(op[offset.operand])),
        scale_(scale),
        offset_(offset) {}

  int64_t width() const { return shape_.back(); }

  void decode(const Call& call, int64_t row, float* out) const {
    const int64_t blocks = std::max(scale_.shape.back(), offset_.shape.back()), size = width() / blocks;
    const float* scales = call.in(scale_.operand) + first_of(scale_.shape, row);
    const int64_t offsets = first_of(offset_.shape, row);
    for (int64_t block = 0, i = row * width(); block < blocks; ++block) {
      const float scale = scales[scale_.shape.back() > 1 ? block : 0];
      const float offset = element_of(call.inputs[offset_.operand], offset_dtype_,
                                      offsets + (offset_.shape.back() > 1 ? block : 0));
      for (const int64_t end = i + size; i < end; ++i)
        *out++ = (element_of(call.inputs[0], dtype_, i) - offset) * scale;
    }
  }

 private:
  int64_t first_of(const Shape& parameter, int64_t row) const {
    int64_t index = 0, stride = parameter.back();
    for (size_t axis = shape_.size() - 1; axis-- > 0; row /= shape_[axis], stride *= parameter[axis])
      index += row % shape_[axis] / (shape_[axis] / parameter[axis]) * stride;
    return index;
  }

  Shape shape_;
  DType dtype_, offset_dtype_;
  Parameter scale_, offset_;
};

Decoder blockwise(const Op& op) { return {op, {1, op[1].shape()}, {2, op[1].shape()}}; }

Step decode_all(const Op& op, const Decoder& decoder) {
  return {[=, rows = op[0].count() / decoder.width()](const Call& call) {
    call.threads.for_ranges(rows, 8 * decoder.width(), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row)
        decoder.decode(call, row, call.out() + row * decoder.width());
    });
  }};
}

Step blockwise_weight(const Op& op) { return decode_all(op, blockwise(op)); }

Step affine_weight(const Op& op) {
  const auto parameter = [&](size_t operand) {
    Shape shape(std::max<int64_t>(op[0].rank(), 1), 1);
    shape[op.integer("axis")] = op[operand].count();
    return Decoder::Parameter{operand, shape};
  };
  return decode_all(op, {op, parameter(2), parameter(1)});
}

Step gather_rows(const Op& op) {
  const Decoder decoder = blockwise(op);
  const int64_t entries = op[0].dim(0), rows = op[0].count() / entries / decoder.width();
  return {[=, count = op[3].count(), wide = op[3].dtype() == DType::int64](const Call& call) {
    call.threads.for_ranges(count * rows, 8 * decoder.width(), [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const int64_t index = wide ? call.in<int64_t>(3)[i / rows] : call.in<int32_t>(3)[i / rows];
        if (index < -entries || index >= entries)
          fail("the index ", index, " is out of range for an axis of size ", entries);
        decoder.decode(call, (index + entries) % entries * rows + i % rows, call.out() + i * decoder.width());
      }
    });
  }};
}

Step look_up_bytes(const Op& op) {
  const auto run = [count = op[0].count()](const Call& call) {
    call.threads.for_ranges(count, 1, [&](int64_t begin, int64_t end) {
      table().look_up(call.in<uint8_t>(1), call.in<uint8_t>(0) + begin, call.out<uint8_t>() + begin,
                      end - begin);
    });
  };
  return {.run = run, .overwrite = 1};
}

const Steps kSteps{{&look_up, look_up_bytes},
                   {&mil::quantize, quantize},
                   {&mil::dequantize, dequantize},
                   {&mil::dynamic_quantize, dynamic_quantize},
                   {&mil::constexpr_affine_dequantize, affine_weight},
                   {&mil::constexpr_blockwise_shift_scale, blockwise_weight},
                   {&gather_blockwise, gather_rows}};

}  // namespace
}  // namespace coreml_ep::cpu
