#include "runtime/accelerator/native_run.h"

#include <cstring>

#include "coreml/guard.h"

namespace coreml_ep::runtime {
namespace {

// NaN and infinity have every bit of the exponent set. The loop has no exit, so that it is vectorised.
template <class Bits>
bool lacks_exponent(const void* data, int64_t count, Bits exponent) {
  Bits found = 0;
  for (int64_t i = 0; i < count; ++i) {
    Bits bits;
    std::memcpy(&bits, static_cast<const Bits*>(data) + i, sizeof(bits));
    found |= (bits & exponent) == exponent;
  }
  return found == 0;
}

bool all_finite(std::span<const mil::Type> types, Passage::Sources data) {
  bool finite = true;
  for (size_t i = 0; i < types.size(); ++i) {
    if (types[i].dtype == mil::DType::fp32)
      finite &= lacks_exponent<uint32_t>(data[i], types[i].count(), 0x7f800000);
    if (types[i].dtype == mil::DType::fp16)
      finite &= lacks_exponent<uint16_t>(data[i], types[i].count(), 0x7c00);
  }
  return finite;
}

}  // namespace

std::string describe_fault(int32_t guard) {
  using coreml::Fault;
  const auto is = [&](Fault fault) { return guard == static_cast<int32_t>(fault); };
  if (is(Fault::integer)) return "an index was out of range, a divisor zero, or an integer beyond int32";
  if (is(Fault::not_finite))
    return "Col2Im, or a dilated convolution with computed weights, read NaN or infinity";
  if (is(Fault::overflow))
    return "fp16 gave NaN or infinity inside the model, or too large a score for a mask; try "
           "Precision=Float32";
  mil::fail("it returned ", guard, " for the guard");
}

NativeRun::NativeRun(native::Model& model, const Passage& passage, Passage::Sources inputs)
    : passage_(passage),
      inputs_(inputs),
      prediction_(model),
      refusal_(passage.stage(inputs, prediction_.inputs())) {
  if (refusal_) return;
  prediction_.run();
  const std::optional<size_t> guard = passage.staging.guard;
  if (const int32_t fault = guard ? *static_cast<const int32_t*>(prediction_.outputs()[*guard]) : 0)
    refusal_ = describe_fault(fault);
}

bool NativeRun::is_suspect() const {
  if (!passage_.staging.uses_fp16 || all_finite(passage_.staging.results, prediction_.outputs()))
    return false;
  const Tensors exact = exact_outputs();  // the padding may hold anything
  return !all_finite(exact.types, exact.data);
}

Tensors NativeRun::exact_outputs() const {
  Tensors exact(passage_.staging.outputs);
  passage_.staging.deliver(inputs_, prediction_.outputs(), exact.data);
  return exact;
}

void NativeRun::deliver(Passage::Targets outputs) const {
  passage_.deliver(inputs_, prediction_.outputs(), outputs, /*carried_over=*/false);
}

}  // namespace coreml_ep::runtime
