// The engine for weights with a scale for each block. A few rows (GEMV) meet the integers directly. For many,
// each slice of a panel is decoded into the cache for the fp32 GEMM, so no whole weight is ever expanded.
#include "cpu/kernels/blockwise.h"

#include <bit>
#include <cstring>

#include "cpu/kernels/dot/int8.h"
#include "cpu/machine/isa.h"
#include "cpu/ops/quantized.h"
#include "cpu/steps/matmul/engine.h"
#include "mil/ops/quantized.h"

namespace coreml_ep::cpu {
namespace {

constexpr int64_t kMaxDirectRows = 8;  // beyond this, decoding once is cheaper than once for each tile

const BlockwiseKernels& table() { return kernels<BlockwiseKernels>(); }

// Equal offsets are not packed.
struct Offsets {
  float first = 0;
  bool vary = false;
};

Offsets offsets_of(Value offset) {
  if (!offset) return {};
  return *offset.constant()->derived<Offsets>(mil::Key("block offsets", offset.type()), [&] {
    const mil::Bytes bytes = offset.constant()->bytes();
    Offsets found{element_of(bytes.get(), offset.dtype(), 0)};
    for (int64_t i = 1, count = offset.count(); i < count && !found.vary; ++i)
      found.vary = element_of(bytes.get(), offset.dtype(), i) != found.first;
    return std::make_shared<Offsets>(found);
  });
}

struct BlockwiseLayout {
  BlockwiseFormat format;
  int64_t columns;
  DType dtype, offset_dtype;

  int64_t heading() const { return format.has_offsets ? 2 : 1; }  // words before a block's elements
  int64_t words() const { return format.block_size * format.bits / 32; }
  int64_t column_bytes() const { return 4 * format.blocks * (heading() + words()); }
  // XOR with these bits makes signed elements unsigned, and greater by `shift`.
  uint32_t flip() const { return dtype == DType::int4 ? 0x88888888 : dtype == DType::int8 ? 0x80808080 : 0; }
  float shift() const { return static_cast<float>(-mil::range_of(dtype).low); }

  // Calls visit(index of a block, index of its first packed word, the distance to its next) for every block.
  template <class Visit>
  void for_blocks(const Visit& visit) const {
    for (int64_t column = 0; column < columns; ++column) {
      const int64_t first = column - column % panel_width();
      const int64_t width = std::min(panel_width(), padded_columns(columns) - first);
      int64_t word = first * column_bytes() / 4 + (column - first);
      for (int64_t block = 0; block < format.blocks; ++block, word += (heading() + words()) * width)
        visit(column * format.blocks + block, word, width);
    }
  }

  mil::Key key() const { return mil::Key("blockwise panels", dtype, offset_dtype, columns, format.blocks); }
  size_t bytes() const { return padded_columns(columns) * column_bytes(); }
  static bool is_lossless() { return true; }

  void pack(const RawWeight& raw, std::byte* out, const Threads& /*threads*/) const {
    std::memset(out, 0, bytes());
    for_blocks([&, count = words(), sign = flip()](int64_t block, int64_t word, int64_t step) {
      uint32_t* to = reinterpret_cast<uint32_t*>(out) + word;
      *to = static_cast<const uint32_t*>(raw.scale)[block];
      if (format.has_offsets)
        *(to += step) = std::bit_cast<uint32_t>(element_of(raw.zero_point, offset_dtype, block) + shift());
      const uint32_t* from = static_cast<const uint32_t*>(raw.data) + block * count;
      for (int64_t i = 0; i < count; ++i) to[(i + 1) * step] = from[i] ^ sign;
    });
  }

  void unpack(const std::byte* packed, std::byte* raw) const {
    for_blocks([&, count = words(), sign = flip()](int64_t block, int64_t word, int64_t step) {
      const uint32_t* from = reinterpret_cast<const uint32_t*>(packed) + word + heading() * step;
      for (int64_t i = 0; i < count; ++i)
        reinterpret_cast<uint32_t*>(raw)[block * count + i] = from[i * step] ^ sign;
    });
  }
};

BlockwiseLayout layout_of(const Product& p) {
  const int64_t blocks = p.weight_scale.dim(1);
  const Offsets offsets = offsets_of(p.weight_zero);
  BlockwiseLayout layout{.format = {mil::bits_of(p.weight.dtype()), blocks, p.depth() / blocks, offsets.vary},
                         .columns = p.columns(),
                         .dtype = p.weight.dtype(),
                         .offset_dtype = (p.weight_zero ? p.weight_zero : p.weight).dtype()};
  layout.format.offset = offsets.first + layout.shift();
  return layout;
}

class BlockwiseEngine final : public Engine {
 public:
  explicit BlockwiseEngine(const Product& p)
      : Engine(p),
        layout_(layout_of(p)),
        depth_(p.depth()),
        rows_(p.x.count() / depth_),
        columns_(p.columns()),
        rounded_(p.params.round_x && layout_.format.bits == 4),
        direct_(rounded_ || rows_ <= kMaxDirectRows) {
    pack_if_constant(p, layout_);
  }

  // The terms of every block of x, and then its rounded rows if there are any.
  size_t scratch_bytes() const override {
    return direct_ ? rows_ * (layout_.format.blocks * sizeof(BlockTerms) + (rounded_ ? depth_ : 0)) : 0;
  }

  void run(const Call& call) const override {
    const Epilogue epilogue = epilogue_(call);
    if (direct_) return multiply_directly(call, epilogue);
    blocking(std::min(depth_, kSliceDepth) * sizeof(float), call)
        .for_each(call.threads, [&](const Block& block) { multiply_decoded(call, epilogue, block); });
  }

 private:
  Blocking blocking(int64_t row_bytes, const Call& call) const {
    return lowp_blocking(/*groups=*/1, rows_, columns_, row_bytes, call.threads.count());
  }
  const std::byte* panel_at(int64_t column) const {
    return packed_weight<std::byte>() + column * layout_.column_bytes();
  }

  void multiply_decoded(const Call& call, const Epilogue& epilogue, const Block& block) const {
    const int64_t panel = panel_width(), end = block.column + block.columns;
    const int64_t slice = mil::round_up(mil::ceil_div(depth_, mil::ceil_div(depth_, kSliceDepth)), 8);
    auto* decoded = reinterpret_cast<float*>(thread_scratch(slice * panel * sizeof(float)));
    for (int64_t first = 0; first < depth_; first += slice) {
      for (int64_t column = block.column; column < end; column += panel) {
        Gemm gemm{.m = block.rows,
                  .n = std::min(panel, end - column),
                  .k = std::min(slice, depth_ - first),
                  .a = call.in(kInput) + block.row * depth_ + first,
                  .a_stride = depth_,
                  .b = decoded,
                  .c = call.out() + block.row * columns_ + column,
                  .c_stride = columns_};
        gemm.epilogue =
            epilogue.at(block.row, column).for_slice(first == 0, first + slice >= depth_, gemm.c, columns_);
        table().decode(layout_.format, panel_at(column), gemm.n, first, gemm.k, decoded);
        multiply(gemm);
      }
    }
  }

  void multiply_directly(const Call& call, const Epilogue& epilogue) const {
    const BlockwiseFormat& format = layout_.format;
    auto* terms = reinterpret_cast<BlockTerms*>(call.scratch);
    auto* bytes = reinterpret_cast<std::byte*>(terms + rows_ * format.blocks);
    call.threads.for_ranges(rows_, 4 * depth_, [&](int64_t begin, int64_t end) {
      const float* x = call.in(kInput) + begin * depth_;
      const int64_t blocks = (end - begin) * format.blocks;
      if (!rounded_) return table().sum(x, blocks, format.block_size, terms + begin * format.blocks);
      table().round(x, blocks, format.block_size, terms + begin * format.blocks, bytes + begin * depth_);
    });
    const auto kernel = !rounded_             ? table().multiply_floats
                        : features().int8_dot ? dot_kernels().multiply_rounded
                                              : table().multiply_rounded;
    const std::byte* a = rounded_ ? bytes : call.in<std::byte>(kInput);
    const int64_t panel = panel_width(), row_bytes = rounded_ ? depth_ : depth_ * sizeof(float);
    blocking(row_bytes, call).for_each(call.threads, [&](const Block& block) {
      float* out = call.out() + block.row * columns_;
      for (int64_t column = block.column, end = column + block.columns; column < end; column += panel) {
        kernel({format, block.rows, std::min(panel, end - column), a + block.row * row_bytes,
                terms + block.row * format.blocks, panel_at(column),
                epilogue.at(block.row, column).in_registers(), out + column, columns_});
      }
      epilogue.afterwards(out + block.column, columns_, block.rows, block.columns);
    });
  }

  BlockwiseLayout layout_;
  int64_t depth_, rows_, columns_;
  bool rounded_;  // x is rounded to int8, block by block
  bool direct_;
};

}  // namespace

std::unique_ptr<Engine> offer_blockwise(const Product& product) {
  return product.is(fused_blockwise) ? std::make_unique<BlockwiseEngine>(product) : nullptr;
}

}  // namespace coreml_ep::cpu
