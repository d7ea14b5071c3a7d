// The engine for dense and grouped convolution with channels last: a GEMM with a row for each position.
// It is indirect convolution: where im2col would copy a row, a table points at the input under each tap.
#include <cmath>

#include "cpu/steps/matmul/engine.h"

namespace coreml_ep::cpu {
namespace {

// With fewer channels, the taps of one kernel line are read as one run, as a run costs a few cycles to start.
constexpr int64_t kShortRun = 32;
// A sum runs tap by tap, and taps often cancel each other, so its partial sums round more than a matrix
// product's. Shorter slices make up for that. The Simulator trades more speed for it.
constexpr int64_t kWindowSlice = 256, kExactSlice = 32;

class IndirectConvolution final : public Engine {
 public:
  explicit IndirectConvolution(const Product& p)
      : Engine(p),
        w_(p.params.window),
        groups_(p.params.groups),
        inputs_(p.x.dim(-1)),
        outputs_(p.columns()),
        m_(p.x.dim(0) * w_.out_count()),
        n_(outputs_ / groups_),
        k_(p.depth()),
        span_(groups_ == 1 && w_.width.dilation == 1 && inputs_ < kShortRun ? w_.width.kernel : 1),
        runs_(w_.taps() / span_),
        fold_(fold_for(k_ / runs_, n_)),
        pointwise_(w_.depth.is_identity() && w_.height.is_identity() && w_.width.is_identity()),
        slice_depth_(p.params.sums_directly ? kExactSlice
                     : pointwise_           ? kSliceDepth
                                            : kWindowSlice) {
    pack_if_constant(p, layout());
  }

  size_t scratch_bytes() const override { return holds_weight() ? 0 : layout().bytes(); }

  void run(const Call& call) const override {
    if (!holds_weight()) layout().pack({call.in(kWeight)}, call.scratch, Threads());
    const float* weight = holds_weight() ? packed_weight() : reinterpret_cast<float*>(call.scratch);
    // Neighbouring windows overlap, so each further row reads only about this many new positions.
    const int64_t fresh = std::min(w_.taps(), 2 * w_.height.stride * w_.width.stride);
    // Threads share the groups where there are few rows.
    const int64_t threads = call.threads.count();
    const Blocking blocks =
        float_blocking(m_, n_, k_, inputs_ * fresh, groups_ == 1 || m_ > 256 ? threads : 1);
    const int64_t parts = blocks.count() >= 2 * threads ? 1 : std::min(groups_, 2 * threads);
    call.threads.for_each(blocks.count() * parts, [&](int64_t i) {
      compute(call, weight, blocks[i / parts], cut(groups_, i % parts, parts));
    });
  }

 private:
  FloatLayout layout() const { return {groups_, k_, n_, /*transposed=*/true, w_.taps(), fold_}; }

  void compute(const Call& call, const float* weight, const Block& block, Range groups) const {
    const Epilogue epilogue = epilogue_(call);
    Gemm gemm{.m = block.rows,
              .n = n_,
              .k = k_,
              .a_stride = inputs_,
              .c_stride = outputs_,
              .fold = fold_,
              .streamed = true,
              .slice_depth = slice_depth_};
    if (!pointwise_) find_runs(call.in(kInput), block, gemm);
    if (groups_ == 1) gemm.next_input = input_after(call.in(kInput), block);
    for (int64_t g = groups.begin; g < groups.end; ++g) {
      gemm.run_offset = g * (inputs_ / groups_);
      if (pointwise_) gemm.a = call.in(kInput) + block.row * inputs_ + gemm.run_offset;
      gemm.b = weight + g * packed_size(k_, n_);
      gemm.c = call.out() + block.row * outputs_ + g * n_;
      gemm.epilogue = epilogue.at(block.row, g * n_);
      multiply(gemm, {0, block.rows, block.column, block.columns});
    }
  }

  // Roughly the part of the input that the next block reads and this one does not.
  std::span<const float> input_after(const float* x, const Block& block) const {
    const int64_t positions = m_ / w_.out_count() * w_.in_count();
    const int64_t reach =
        w_.height.source(0, w_.height.kernel - 1) * w_.width.in + w_.width.source(0, w_.width.kernel - 1);
    const double ratio = static_cast<double>(positions) / static_cast<double>(m_);
    const auto source = [&](int64_t row) {
      return x + std::clamp<int64_t>(std::llround(static_cast<double>(row) * ratio) + reach, 0, positions) *
                     inputs_;
    };
    return {source(block.row + block.rows), source(block.row + 2 * block.rows)};
  }

  // Makes the table for Gemm::runs, in this thread's scratch.
  void find_runs(const float* x, const Block& block, Gemm& gemm) const {
    const int64_t length = span_ * inputs_, entries = runs_ * block.rows, across = w_.width.kernel / span_;
    auto** table = reinterpret_cast<const float**>(thread_scratch(entries * sizeof(float*)));
    auto* zeros = reinterpret_cast<float*>(
        thread_scratch((span_ > 1 ? entries + 1 : 1) * length * sizeof(float), /*slot=*/1));
    std::fill_n(zeros, length, 0.0F);
    std::fill_n(table, entries, zeros);
    float* spare = zeros + length;
    for (int64_t done = 0; done < block.rows;) {
      const int64_t line = (block.row + done) / w_.width.out, first = (block.row + done) % w_.width.out;
      const Range positions{first, std::min(w_.width.out, first + block.rows - done)};
      const float* image = x + line / w_.out_lines() * w_.in_count() * inputs_;
      w_.for_lines(line % w_.out_lines(), [&](int64_t source, int64_t kernel_line) {
        for (int64_t tap = 0; tap < across; ++tap) {
          point_at(image + source * w_.width.in * inputs_, tap, positions,
                   table + (kernel_line * across + tap) * block.rows + done, spare);
        }
      });
      done += positions.size();
    }
    gemm.runs = table;
    gemm.taps = runs_;
    if (length >= kShortRun) gemm.padding = zeros;
  }

  // Enters the run that starts at `tap` for some positions of a line. One that is partly padding is copied.
  void point_at(const float* line, int64_t tap, Range positions, const float** entries, float*& spare) const {
    const WindowAxis& axis = w_.width;
    const int64_t begin = std::clamp(axis.positions_inside(tap).begin, positions.begin, positions.end);
    const int64_t end = std::clamp(axis.positions_inside(tap + span_ - 1).end, begin, positions.end);
    const int64_t step = axis.stride * inputs_;
    for (int64_t i = begin, offset = axis.source(begin, tap) * inputs_; i < end; ++i, offset += step) {
      entries[i - positions.begin] = line + offset;
    }
    if (span_ == 1) return;
    for (const Range edge : {Range{positions.begin, begin}, Range{end, positions.end}}) {
      for (int64_t i = edge.begin; i < edge.end; ++i) {
        const Range taps = axis.taps_inside(i);
        if (taps.size() == 0) continue;
        std::fill_n(spare, span_ * inputs_, 0.0F);
        std::copy_n(line + axis.source(i, taps.begin) * inputs_, taps.size() * inputs_,
                    spare + taps.begin * inputs_);
        entries[i - positions.begin] = spare;
        spare += span_ * inputs_;
      }
    }
  }

  Window w_;
  int64_t groups_, inputs_, outputs_;
  int64_t m_, n_, k_;    // of one group's product
  int64_t span_, runs_;  // taps in a run, and runs in a row
  int64_t fold_;
  bool pointwise_;
  int64_t slice_depth_;
};

}  // namespace

std::unique_ptr<Engine> offer_indirect_convolution(const Product& product) {
  return product.is(conv_last) ? std::make_unique<IndirectConvolution>(product) : nullptr;
}

}  // namespace coreml_ep::cpu
