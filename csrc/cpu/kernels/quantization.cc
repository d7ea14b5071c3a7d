#include "cpu/kernels/quantization.h"

#include "cpu/kernels/bytes.h"

namespace coreml_ep::cpu {
namespace {

// It divides, as ONNX says: a product with the reciprocal would round some ties the other way.
void quantize(const Affine& how, const float* x, uint8_t* out, int64_t count) {
  const auto lowest = static_cast<float>((how.is_signed ? -128 : 0) - how.zero_point);
  const Vec scale = splat(how.scale), low = splat(lowest), high = splat(lowest + 255);
  const Words zero_point = hn::Set(kWords, how.zero_point);
  for_vectors(count, [&](int64_t i, int64_t n) COREML_EP_INLINE {
    store_bytes(to_steps(load(x + i, n) / scale, low, high, zero_point), out + i, n);
  });
}

void dequantize(const Affine& how, const uint8_t* x, float* out, int64_t count) {
  const Vec scale = splat(how.scale);
  const Words zero_point = hn::Set(kWords, how.zero_point);
  const auto run = [&]<class Byte>(Byte) {
    for_vectors(count, [&](int64_t i, int64_t n) COREML_EP_INLINE {
      store(hn::ConvertTo(kF, load_bytes<Byte>(x + i, n) - zero_point) * scale, out + i, n);
    });
  };
  how.is_signed ? run(int8_t{}) : run(uint8_t{});
}

Interval range(const float* x, int64_t count) {
  constexpr int kChains = 4;
  Vec low[kChains], high[kChains];
  unroll<kChains>([&](int c) COREML_EP_INLINE { low[c] = high[c] = hn::Zero(kF); });
  const auto take = [&](int c, Vec v) COREML_EP_INLINE {
    low[c] = hn::Min(v, low[c]);
    high[c] = hn::Max(v, high[c]);
  };
  for (; count >= kChains * kLanes; count -= kChains * kLanes, x += kChains * kLanes) {
    unroll<kChains>([&](int c) COREML_EP_INLINE { take(c, load(x + c * kLanes)); });
  }
  for_vectors(count, [&](int64_t i, int64_t n) COREML_EP_INLINE { take(0, load(x + i, n)); });
  return {hn::ReduceMin(kF, hn::Min(hn::Min(low[0], low[1]), hn::Min(low[2], low[3]))),
          hn::ReduceMax(kF, hn::Max(hn::Max(high[0], high[1]), hn::Max(high[2], high[3])))};
}

// Flipping the top bit turns int8 into uint8 that is greater by 128.
constexpr hn::ScalableTag<uint8_t> kBytes;
constexpr int64_t kByteLanes = hn::MaxLanes(kBytes);

void maximum(bool is_signed, const uint8_t* x, const int64_t* offsets, int64_t taps, uint8_t* out,
             int64_t count) {
  const auto flip = hn::Set(kBytes, is_signed ? 128 : 0);
  for (int64_t i = 0; i < count; i += kByteLanes) {
    const size_t n = HWY_MIN(count - i, kByteLanes);
    auto most = hn::Zero(kBytes);
    for (int64_t j = 0; j < taps; ++j) {
      most = hn::Max(most, hn::Xor(hn::LoadN(kBytes, x + offsets[j] + i, n), flip));
    }
    hn::StoreN(hn::Xor(most, flip), kBytes, out + i, n);
  }
}

int32_t sum(bool is_signed, const uint8_t* x, int64_t count) {
  constexpr hn::ScalableTag<uint64_t> kTotals;
  const auto flip = hn::Set(kBytes, is_signed ? 128 : 0);
  auto totals = hn::Zero(kTotals);
  int64_t i = 0;
  for (; i < count; i += kByteLanes) {
    totals += hn::SumsOf8(hn::Xor(hn::LoadN(kBytes, x + i, HWY_MIN(count - i, kByteLanes)), flip));
  }
  return static_cast<int32_t>(hn::ReduceSum(kTotals, totals) - (is_signed ? 128 * i : 0));
}

// The low half of a byte chooses within each sixteenth of the table, and the high half among them.
void look_up(const uint8_t* table, const uint8_t* x, uint8_t* out, int64_t count) {
  int64_t i = 0;
  for (; kIsa != Isa::baseline && i + kByteLanes <= count; i += kByteLanes) {
    const auto bytes = hn::LoadU(kBytes, x + i);
    const auto low = hn::And(bytes, hn::Set(kBytes, 15)), high = hn::ShiftRight<4>(bytes);
    auto found = hn::Zero(kBytes);
    unroll<16>([&](int part) COREML_EP_INLINE {
      found = hn::IfThenElse(high == hn::Set(kBytes, part),
                             hn::TableLookupBytes(hn::LoadDup128(kBytes, table + 16 * part), low), found);
    });
    hn::StoreU(found, kBytes, out + i);
  }
  for (; i < count; ++i) out[i] = table[x[i]];
}

}  // namespace

template <>
const QuantizationKernels& table_for<QuantizationKernels, kIsa>() {
  static constexpr QuantizationKernels kTable{quantize, dequantize, range, maximum, sum, look_up};
  return kTable;
}

}  // namespace coreml_ep::cpu
