// The kernel for matmul_blockwise. A few rows meet the weight's integers directly. For many, each slice of a
// panel is decoded into the cache and handed to the fp32 product, so no whole weight is ever expanded.
#include "cpu/kernels/blockwise.h"

#include <bit>
#include <cstring>

#include "cpu/kernels/dot/int8.h"
#include "cpu/machine/isa.h"
#include "cpu/ops/fused.h"
#include "cpu/steps/elementwise/quantization.h"
#include "cpu/steps/matmul/blocking.h"
#include "mil/ops/quantized.h"

namespace coreml_ep::cpu {
namespace {

constexpr size_t kBlockScale = kResidual + 1, kOffset = kResidual + 2;  // operands of fused_blockwise

constexpr int64_t kMaxDirectRows = 8;  // beyond this, decoding once is cheaper than once for each tile
constexpr int64_t kSliceDepth = 512;

const BlockwiseKernels& table() { return kernels<BlockwiseKernels>(); }
int64_t panel() { return kernels<SumKernels>().panel; }

struct Weight {
  BlockwiseFormat format;
  int64_t columns;
  std::shared_ptr<std::byte> panels;

  int64_t depth() const { return format.blocks * format.block_size; }
  int64_t heading() const { return format.has_offsets ? 2 : 1; }
  int64_t words() const { return format.block_size * format.bits / 32; }
  int64_t column_bytes() const { return 4 * format.blocks * (heading() + words()); }
  int64_t padded_columns() const { return mil::round_up(columns, kernels<SumKernels>().lanes); }
  std::byte* panel_at(int64_t column) const { return panels.get() + column * column_bytes(); }

  // Calls visit(index of a block, its first packed word, the distance to its next) for every block.
  template <class Visit>
  void for_blocks(const Visit& visit) const {
    for (int64_t column = 0; column < columns; ++column) {
      const int64_t first = column - column % panel(), width = std::min(panel(), padded_columns() - first);
      auto* word = reinterpret_cast<uint32_t*>(panel_at(first)) + (column - first);
      for (int64_t block = 0; block < format.blocks; ++block, word += (heading() + words()) * width)
        visit(column * format.blocks + block, word, width);
    }
  }
};

// Flipping these bits makes signed elements unsigned, and greater by half their range.
uint32_t sign_bits(DType dtype) {
  return dtype == DType::int4 ? 0x88888888 : dtype == DType::int8 ? 0x80808080 : 0;
}

std::shared_ptr<Weight> pack(Value data, Value scale, Value offset) {
  const mil::Bytes elements = data.constant()->bytes(), scales = scale.constant()->bytes(),
                   offsets = offset ? offset.constant()->bytes() : nullptr;
  const uint32_t flip = sign_bits(data.dtype());
  const auto offset_of = [&, shift = static_cast<float>(-mil::range_of(data.dtype()).low)](int64_t block) {
    return offset ? element_of(offsets.get(), offset.dtype(), block) + shift : shift;
  };
  BlockwiseFormat format{mil::bits_of(data.dtype()), scale.dim(1), data.dim(1) / scale.dim(1), false,
                         offset_of(0)};
  for (int64_t i = 1; i < scale.count() && !format.has_offsets; ++i)
    format.has_offsets = offset_of(i) != format.offset;

  auto weight = std::make_shared<Weight>(Weight{format, data.dim(0)});
  const int64_t size = weight->padded_columns() * weight->column_bytes(), words = weight->words();
  weight->panels = mil::allocate(size);
  std::memset(weight->panels.get(), 0, size);
  weight->for_blocks([&](int64_t block, uint32_t* to, int64_t step) {
    *to = reinterpret_cast<const uint32_t*>(scales.get())[block];
    if (format.has_offsets) *(to += step) = std::bit_cast<uint32_t>(offset_of(block));
    const auto* from = reinterpret_cast<const uint32_t*>(elements.get()) + block * words;
    for (int64_t i = 0; i < words; ++i) to[(i + 1) * step] = from[i] ^ flip;
  });
  return weight;
}

// Made once for all shapes. It takes the place of the raw elements.
std::shared_ptr<const Weight> packed_weight(Value data, Value scale, Value offset) {
  mil::Key key("blockwise", data.type());
  for (const Value part : {scale, offset}) {
    key.add(part ? part.constant() : nullptr);
    if (part) key.add(part.type());
  }
  auto weight = data.constant()->derived<Weight>(key, [&] { return pack(data, scale, offset); });
  data.constant()->release([weight, flip = sign_bits(data.dtype())](std::byte* out) {
    weight->for_blocks([&](int64_t block, const uint32_t* from, int64_t step) {
      for (int64_t i = 0; i < weight->words(); ++i)
        reinterpret_cast<uint32_t*>(out)[block * weight->words() + i] =
            from[(weight->heading() + i) * step] ^ flip;
    });
  });
  return weight;
}

void multiply_decoded(const Weight& weight, const Epilogue& epilogue, const Call& call,
                      const PanelBlock& block) {
  const int64_t depth = weight.depth(), end = block.column + block.columns;
  const int64_t slice = mil::round_up(mil::ceil_div(depth, mil::ceil_div(depth, kSliceDepth)), 8);
  auto* decoded = reinterpret_cast<float*>(thread_scratch(slice * panel() * sizeof(float)));
  for (int64_t first = 0; first < depth; first += slice) {
    for (int64_t column = block.column; column < end; column += panel()) {
      Gemm gemm{.m = block.rows,
                .n = std::min(panel(), end - column),
                .k = std::min(slice, depth - first),
                .a = call.in(0) + block.row * depth + first,
                .a_stride = depth,
                .b = decoded,
                .c = call.out() + block.row * weight.columns + column,
                .c_stride = weight.columns};
      gemm.epilogue = epilogue.at(block.row, column);
      if (first + slice < depth) gemm.epilogue.activation = {};
      if (first > 0) {
        gemm.epilogue.bias = nullptr;
        gemm.epilogue.residual = gemm.c;
      }
      table().decode(weight.format, weight.panel_at(column), gemm.n, first, gemm.k, decoded);
      multiply(gemm);
    }
  }
}

// The scratch memory holds the terms of every block of x, and then its rounded rows if there are any.
void multiply_directly(const Weight& weight, int64_t rows, bool rounded, const Epilogue& epilogue,
                       const Call& call) {
  const BlockwiseFormat& format = weight.format;
  const int64_t depth = weight.depth(), row_bytes = rounded ? depth : depth * sizeof(float);
  auto* terms = reinterpret_cast<BlockTerms*>(call.scratch);
  auto* bytes = reinterpret_cast<std::byte*>(terms + rows * format.blocks);
  call.threads.for_ranges(rows, 4 * depth, [&](int64_t begin, int64_t end) {
    const float* x = call.in(0) + begin * depth;
    const int64_t blocks = (end - begin) * format.blocks;
    if (!rounded) return table().sum(x, blocks, format.block_size, terms + begin * format.blocks);
    table().round(x, blocks, format.block_size, terms + begin * format.blocks, bytes + begin * depth);
  });
  const auto run = !rounded              ? table().multiply_floats
                   : features().int8_dot ? dot_kernels().multiply_rounded
                                         : table().multiply_rounded;
  const std::byte* a = rounded ? bytes : call.in<std::byte>(0);
  const PanelBlocks blocks(1, rows, weight.columns, row_bytes, call.threads.count());
  call.threads.for_each(blocks.count(), [&](int64_t i) {
    const PanelBlock block = blocks[i];
    for (int64_t column = block.column, end = column + block.columns; column < end; column += panel()) {
      run({format, block.rows, std::min(panel(), end - column), a + block.row * row_bytes,
           terms + block.row * format.blocks, weight.panel_at(column),
           epilogue.at(block.row, column).in_registers(), call.out() + block.row * weight.columns + column,
           weight.columns});
    }
    epilogue.afterwards(call.out() + block.row * weight.columns + block.column, weight.columns, block.rows,
                        block.columns);
  });
}

Step fused_product(const Op& op) {
  const auto weight = packed_weight(op[kWeight], op[kBlockScale], op[kOffset]);
  const EpilogueOf epilogue_of(op);
  const int64_t depth = weight->depth(), rows = op[kInput].count() / depth;
  const bool rounded = op.flag("round_x") && weight->format.bits == 4,
             direct = rounded || rows <= kMaxDirectRows;
  const auto run = [=](const Call& call) {
    const Epilogue epilogue = epilogue_of(call, weight->columns);
    if (direct) return multiply_directly(*weight, rows, rounded, epilogue, call);
    const PanelBlocks blocks(1, rows, weight->columns, std::min(depth, kSliceDepth) * 4,
                             call.threads.count());
    call.threads.for_each(blocks.count(),
                          [&](int64_t i) { multiply_decoded(*weight, epilogue, call, blocks[i]); });
  };
  return {.run = run,
          .scratch_bytes =
              direct ? rows * (weight->format.blocks * sizeof(BlockTerms) + (rounded ? depth : 0)) : 0,
          .packed = 1U << kWeight | 1U << kBlockScale | 1U << kOffset,
          .overwrite = epilogue_of.overwrite(),
          .flops = 2 * op.output().count() * depth};
}

// The same with an empty epilogue. The bias comes last here.
Step product(const Op& op) {
  mil::Arguments arguments =
      fused_blockwise.with(op[0], op[1], op[4], {}, {}, op[2], op[3], 0, 0, 0, op.flag("round_x"));
  Step step = fused_product({&fused_blockwise, arguments.inputs, arguments.params, op.outputs});
  step.run = [run = std::move(step.run)](const Call& call) {
    const void* const inputs[] = {call.inputs[0], nullptr, call.inputs[4]};
    run({inputs, call.outputs, call.scratch, call.threads});
  };
  step.packed = 0b1110;
  return step;
}

const Steps kSteps{{&mil::matmul_blockwise, product}, {&fused_blockwise, fused_product}};

}  // namespace
}  // namespace coreml_ep::cpu
