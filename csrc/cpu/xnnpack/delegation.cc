// Hands the layers that XNNPACK can run to it, as steps of the same plan. The session's threads each run a
// piece of a layer, so there is no second pool to compete with ONNX Runtime's.
#include <cstring>
#include <utility>

#include "cpu/machine/isa.h"
#include "cpu/ops/channels_last.h"
#include "cpu/passes/passes.h"
#include "cpu/steps/matmul/engine.h"
#include "cpu/steps/tensor/strided.h"
#include "cpu/xnnpack/non_finite.h"
#include "cpu/xnnpack/piece_runtime.h"
#include "mil/mutex.h"
#include "mil/ops/linear.h"

namespace coreml_ep::xnnpack {
namespace {

using cpu::Call;
using mil::Op;
using mil::OpDef;

constexpr size_t kPage = 4096;  // or a divisor of the real size

// An op under another name, by which the plan finds the step below and the report knows it.
struct Twin : OpDef {
  constexpr Twin(const OpDef& op, std::string_view twin_name) : OpDef(op), original(&op) { name = twin_name; }
  const OpDef* original;
};

constexpr Twin kTwins[] = {
    {cpu::conv_last, "xnnpack_conv"},    {cpu::depthwise_last, "xnnpack_depthwise"},
    {cpu::pool_last, "xnnpack_pool"},    {mil::matmul, "xnnpack_matmul"},
    {mil::linear, "xnnpack_linear"},     {cpu::fused_matmul, "xnnpack_fused_matmul"},
    {cpu::lowp_product, "xnnpack_int8"},
};

void swap_last_axes(mil::DType dtype, const void* from, mil::AxisSplit shape, void* to) {
  const auto [outer, rows, columns] = shape;
  const cpu::StridedCopy::View source{0, {rows * columns, 1, columns}}, target{0, {rows * columns, rows, 1}};
  cpu::StridedCopy(mil::size_of(dtype), {outer, columns, rows}, source, target).run(from, to, cpu::Threads());
}

// A weight as XNNPACK reads it: see Layer::stored.
struct FilterLayout {
  mil::DType dtype;
  mil::AxisSplit stored;

  mil::Key key() const { return mil::Key("xnnpack filters", dtype, stored.size, stored.inner); }
  size_t bytes() const { return stored.outer * stored.size * stored.inner * mil::size_of(dtype); }
  static bool is_lossless() { return true; }
  void pack(const cpu::RawWeight& raw, std::byte* out, const cpu::Threads& /*threads*/) const {
    swap_last_axes(dtype, raw.data, stored, out);
  }
  void unpack(const std::byte* packed, std::byte* raw) const {
    swap_last_axes(dtype, packed, {stored.outer, stored.inner, stored.size}, raw);
  }
};

mil::Bytes filters_of(const Layer& layer) {
  if (!layer.weight) return nullptr;
  if (layer.stored.size == 1 || layer.stored.inner == 1) return layer.weight->bytes();
  return cpu::pack_once(FilterLayout{layer.dtype, layer.stored}, layer.weight);
}

// The operators that serve one run of one step.
struct Operators {
  mil::Key step;
  int threads;
  std::vector<Piece> pieces;
  std::vector<std::optional<PieceRuntime>> runtimes;  // each is made by the first thread to need it
};

// XNNPACK packs a weight anew for each shape, so the idle operators of one weight are limited in number.
class IdleOperators {
 public:
  std::optional<Operators> take(const mil::Key& step, int threads) const {
    const std::scoped_lock lock(mutex_);
    const auto found = std::ranges::find_if(
        idle_, [&](const Operators& c) { return c.step == step && c.threads >= threads; });
    if (found == idle_.end()) return std::nullopt;
    Operators operators = std::move(*found);
    idle_.erase(found);
    return operators;
  }
  void put_back(Operators operators) const {
    const std::scoped_lock lock(mutex_);
    if (idle_.size() == kMaxIdle) idle_.erase(idle_.begin());
    idle_.push_back(std::move(operators));
  }

 private:
  static constexpr size_t kMaxIdle = 3;
  mutable mil::Mutex mutex_;
  mutable std::vector<Operators> idle_;  // the least recently used first
};

// Equal for layers that can share their operators, given the weight.
mil::Key identity_of(const Layer& l) {
  mil::Key key("xnnpack layer", l.kind, l.dtype, l.images, l.groups, l.inputs, l.outputs, l.stored.size,
               l.stored.inner, l.input_zero, l.weight_zero, l.output_zero, double{l.low}, double{l.high},
               l.bias);
  for (const cpu::WindowAxis& axis : {l.height, l.width}) key.add_bytes(&axis, sizeof(axis));
  key.add_bytes(l.scales.data(), l.scales.size() * sizeof(float));
  return key;
}

void finish_row(const cpu::Epilogue& e, const float* sums, float* out, int64_t count) {
  const auto& k = cpu::kernels<cpu::ElementwiseKernels>();
  const auto apply = [&](cpu::Arithmetic op, const float* operand, int64_t step) {
    k.combine(op, std::exchange(sums, out), 1, operand, step, out, count);
  };
  if (e.alpha != 1) apply(cpu::Arithmetic::mul, &e.alpha, 0);
  if (e.scale) apply(cpu::Arithmetic::mul, e.scale, 1);
  if (e.bias) apply(cpu::Arithmetic::add, e.bias, 1);
  if (e.residual) apply(cpu::Arithmetic::add, e.residual, 1);
  if (e.activation.kind != cpu::Activation::Kind::none || sums != out)
    k.activate(e.activation, sums, out, count);
}

class Delegate {
 public:
  explicit Delegate(const Op& op)
      : layer_(layer_of(op).value()),
        filters_(filters_of(layer_)),
        identity_(identity_of(layer_)),
        input_bytes_(op[0].type().bytes()) {
    const auto make = [] { return std::make_shared<IdleOperators>(); };
    idle_ =
        layer_.weight ? layer_.weight->derived<IdleOperators>(mil::Key("xnnpack operators"), make) : make();
    if (layer_.leaves_epilogue) epilogue_.emplace(cpu::product_of(op).value());
  }

  cpu::Step step() const {
    return {.run = *this,
            .scratch_bytes = input_bytes_,
            .packed = layer_.weight ? 1U << cpu::kWeight : 0,
            .flops = 2 * layer_.pixels() * layer_.output_channels() * layer_.taps() * layer_.inputs};
  }

  void operator()(const Call& call) const {
    const std::byte* input = call.in<std::byte>(0);
    // The host's tensors have no room after their end, but reading on within a page is harmless.
    if ((reinterpret_cast<uintptr_t>(input) + input_bytes_ - 1) % kPage + kOverread >= kPage) {
      input = static_cast<std::byte*>(std::memcpy(call.scratch, input, input_bytes_));
    }
    const int threads = call.threads.count();
    std::optional<Operators> operators = idle_->take(identity_, threads);
    if (!operators) operators = Operators{identity_, threads, pieces_of(layer_, threads)};
    operators->runtimes.resize(operators->pieces.size());
    call.threads.for_each(std::ssize(operators->pieces), [&](int64_t i) {
      std::optional<PieceRuntime>& op = operators->runtimes[i];
      run(op ? *op : op.emplace(layer_, operators->pieces[i], filters_), operators->pieces[i], input, call);
    });
    idle_->put_back(std::move(*operators));
  }

 private:
  void run(PieceRuntime& op, const Piece& piece, const std::byte* input, const Call& call) const {
    const size_t size = mil::size_of(layer_.dtype), row_bytes = piece.channels * size;
    const int64_t channels = layer_.output_channels(),
                  rows = piece.images * piece.height.out * piece.width.out;
    std::byte* out = call.out<std::byte>() + (piece.first_output * channels + piece.first_channel) * size;
    std::byte* sums = piece.channels == channels ? out : cpu::thread_scratch(rows * row_bytes);
    input += piece.first_input * layer_.input_channels() * size;
    op.run(input, sums);
    if (layer_.dtype == mil::DType::fp32) {
      redo_non_finite(layer_, piece, reinterpret_cast<const float*>(filters_.get()),
                      reinterpret_cast<const float*>(input), reinterpret_cast<float*>(sums));
    }
    if (epilogue_) {
      const cpu::Epilogue epilogue = (*epilogue_)(call);
      for (int64_t i = 0; i < rows; ++i) {
        finish_row(epilogue.at(piece.first_output + i, piece.first_channel),
                   reinterpret_cast<float*>(sums) + i * piece.channels,
                   reinterpret_cast<float*>(out) + i * channels, piece.channels);
      }
    } else if (sums != out) {
      for (int64_t i = 0; i < rows; ++i)
        std::memcpy(out + i * channels * size, sums + i * row_bytes, row_bytes);
    }
  }

  Layer layer_;
  mil::Bytes filters_;
  mil::Key identity_;
  size_t input_bytes_;
  std::shared_ptr<const IdleOperators> idle_;
  std::optional<cpu::EpilogueOf> epilogue_;
};

cpu::Step prepare(const Op& twin) {
  Op op = twin;
  op.def = static_cast<const Twin*>(twin.def)->original;
  return Delegate(op).step();
}

const cpu::Steps kSteps{{&kTwins[0], prepare}, {&kTwins[1], prepare}, {&kTwins[2], prepare},
                        {&kTwins[3], prepare}, {&kTwins[4], prepare}, {&kTwins[5], prepare},
                        {&kTwins[6], prepare}};

}  // namespace
}  // namespace coreml_ep::xnnpack

void coreml_ep::cpu::delegate_to_xnnpack(mil::Program& program, mil::Context&, const Settings& settings) {
  using namespace xnnpack;
  if (!settings.xnnpack) return;
  for (Op* op : program.ops) {
    const Twin* twin = std::ranges::find(kTwins, op->def, &Twin::original);
    if (twin != std::end(kTwins) && layer_of(*op)) op->def = twin;
  }
}
