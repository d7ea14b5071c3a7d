#include "coreml/guard.h"

#include <cmath>

#include "coreml/range.h"
#include "mil/ops/reduction.h"
#include "mil/ops/tensor.h"

namespace coreml_ep::coreml {
namespace {

Value over_all_axes(const mil::Reduce& reduce, Value x) {
  return mil::reshape(reduce(x, mil::iota(0, x.rank()), /*keep_dims=*/true), {1});
}

// NaN for floats, and the lowest int32 for integers and bools.
Value spoil(Value x, Value guard) {
  const Value failed = mil::greater(guard, mil::like(guard, 0));
  if (!mil::is_float(x.dtype())) return mil::select(failed, mil::like(x, INT32_MIN), x);
  // The root is 1 or NaN. It is taken in fp32, which keeps it off the Neural Engine.
  return x * mil::cast(mil::sqrt(1.0 - mil::cast(failed, DType::fp32) * 2.0), x.dtype());
}

}  // namespace

Value is_finite(Value x) { return mil::less(mil::abs(x), mil::like(x, HUGE_VAL)); }

void Guard::raise(Value faults) {
  if (faults.constant() && range_of(faults).high == 0) return;
  // Tests of fp16 values stay in fp16, so that they can run on the device that computes those values.
  const DType dtype = fault_ == Fault::overflow ? DType::fp16 : DType::int32;
  const Value any = over_all_axes(mil::reduce_max, mil::cast(faults, dtype));
  raised_ = raised_ ? mil::maximum(raised_, any) : any;
}

// A sum keeps every infinity and NaN, where a device's maximum may drop a NaN. The terms are scaled so that
// 16 million of the largest still fit.
void Guard::raise_unless_finite(Value x) {
  if (x.dtype() != DType::fp16) return raise(mil::logical_not(is_finite(x)));
  const Value sum = over_all_axes(mil::reduce_sum, x * kSmallestHalf);
  sum_ = sum_ ? sum_ + sum : sum;
}

void Guard::add_output(mil::Builder& b) {
  if (sum_) raise(mil::logical_not(is_finite(sum_)));
  if (!raised_) return;
  b.output("guard", mil::cast(raised_, DType::int32) * static_cast<double>(fault_));
}

Program settle_guards(const Program& program, mil::Context& context, size_t outputs, bool spoil_outputs) {
  Values results;
  const auto collect = [&](const mil::Port&, Value x) {
    results.push_back(x);
    return x;
  };
  const auto settle = [&](mil::Builder& b) {
    Value guard = results[outputs];
    for (size_t i = outputs + 1; i < results.size(); ++i) guard = mil::maximum(guard, results[i]);
    b.set_node(-1);
    for (size_t i = 0; i < outputs; ++i) {
      b.output(program.outputs[i].name, spoil_outputs ? spoil(results[i], guard) : results[i]);
    }
    if (!spoil_outputs) b.output("guard", guard);
  };
  Program settled = mil::rewrite(program, context, {.output = collect, .finally = settle});
  settled.outputs.erase(settled.outputs.begin(), settled.outputs.begin() + std::ssize(program.outputs));
  settled.prune();
  return settled;
}

}  // namespace coreml_ep::coreml
