#include "mil/blocked_channels.h"

#include "mil/ops/tensor.h"

namespace coreml_ep::mil {
namespace {

const Ints kToBlocks{0, 1, 3, 4, 2};

int64_t count_blocks(Value x, int64_t block) {
  if (x.rank() != 4 || x.dim(1) % block != 0)
    fail("the shape ", x.shape(), " is not that of an image with whole blocks of ", block, " channels");
  return x.dim(1) / block;
}

}  // namespace

Value block_channels(Value x, int64_t block) {
  const int64_t blocks = count_blocks(x, block);
  return reshape(transpose(reshape(x, {x.dim(0), blocks, block, x.dim(2), x.dim(3)}), kToBlocks), x.shape());
}

Value unblock_channels(Value x, int64_t block) {
  const int64_t blocks = count_blocks(x, block);
  const Value stored = reshape(x, {x.dim(0), blocks, x.dim(2), x.dim(3), block});
  return reshape(transpose(stored, inverse_of(kToBlocks)), x.shape());
}

const Op* blocking_of(Value x) {
  const Op* view = x.from(reshape);
  const Op* op = (view ? (*view)[0] : x).from(transpose);
  if (!op || !std::ranges::equal(op->param("perm").ints, kToBlocks)) return nullptr;
  const int64_t block = op->output().dim(-1);
  return block == kNarrowBlock || block == kWideBlock ? op : nullptr;
}

Value PaddedChannels::padded_to(int64_t channels) const {
  if (channels <= real.dim(1)) return slice(real, 1, 0, channels);
  return pad(real, {0, 0, 0, channels - real.dim(1), 0, 0, 0, 0}, "constant", fill);
}

PaddedChannels without_padding(Value x) {
  const Op* op = x.from(pad);
  if (!op || x.rank() != 4 || op->text("mode") != "constant") return {x};
  if (op->ints("pad") != Ints{0, 0, 0, x.dim(1) - (*op)[0].dim(1), 0, 0, 0, 0}) return {x};
  return {(*op)[0], op->param("constant_val").real};
}

}  // namespace coreml_ep::mil
