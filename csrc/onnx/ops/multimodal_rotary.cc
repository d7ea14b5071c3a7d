// M-RoPE, the rotary embedding of Qwen's vision models. A token has three positions (time, height and width),
// and each pair of a head turns by one of them.
#include "mil/ops/bounds.h"
#include "mil/ops/elementwise.h"
#include "mil/ops/rotary.h"
#include "mil/ops/tensor.h"
#include "onnx/ops/attention.h"
#include "onnx/ops/operand_shapes.h"

namespace coreml_ep::onnx {
namespace {

constexpr int64_t kPositions = 3;

// For each pair, whether it turns by `position`, which is 1 or 2. The sections lie one after another, or
// else take turns until each is used up. All other pairs turn by position 0.
Ints pairs_of(int64_t position, const Ints& sections, bool take_turns) {
  const int64_t begin = sections[0] + (position == 2 ? sections[1] : 0), count = sections[position];
  Ints chosen(sections[0] + sections[1] + sections[2]);
  for (int64_t i = 0; i < std::ssize(chosen); ++i) {
    chosen[i] =
        take_turns ? i % kPositions == position && i / kPositions < count : i >= begin && i < begin + count;
  }
  return chosen;
}

Emitter multimodal_rotary_embedding(Node& node) {
  const int64_t heads = node.integer("num_heads", 0), rotated = node.integer("rotary_embedding_dim", 0);
  const bool interleaved = node.integer("interleaved", 0) == 1;
  const float scale = node.real("scale", 1);
  const int64_t layout = node.integer("mrope_layout", 0);
  const Ints sections = node.require<Ints>("mrope_section");
  node.ignore("is_packed_batching");  // it only lets a sequence be longer than the tables
  if (layout != 0 && layout != 1) node.refuse("its mrope_layout is ", layout);
  const auto is_size = [](int64_t size) { return size >= 0 && size <= mil::kMaxElements; };
  if (sections.size() != kPositions || !std::ranges::all_of(sections, is_size))
    node.refuse("its mrope_section is ", sections);

  return [=](Builder& b, Inputs in) {
    const bool flat = in[0].rank() == 3;
    if (!flat) expect_rank(in[0], 4, "the input");
    if (in[0].count() == 0) return in[0];
    const Value x = flat ? with_heads(in[0], heads) : in[0];
    const int64_t size = rotated > 0 ? rotated : x.dim(3), pairs = sections[0] + sections[1] + sections[2];
    if (size != 2 * pairs) fail("the sections ", sections, " do not add up to half of ", size, " elements");
    expect_shape(in[1], {kPositions, x.dim(0), in[0].dim(-2)}, "position_ids");
    expect_rank(in[2], 2, "cos_cache");
    expect_shape(in[2], {in[2].dim(0), pairs}, "cos_cache");
    expect_shape(in[3], in[2].shape(), "sin_cache");

    const Value positions = mil::check_bounds(in[1], in[2].dim(0) - 1, "position");
    const auto at_tokens = [&](Value table) {
      const auto rows = [&](int64_t i) {
        return mil::gather(table, squeeze(slice(positions, 0, i, i + 1), 0), 0);
      };
      Value mixed = rows(0);
      for (int64_t i = 1; i < kPositions; ++i)
        mixed = mil::select(b.ints(pairs_of(i, sections, layout == 1), DType::boolean), rows(i), mixed);
      return unsqueeze(mixed * scale, flat ? 2 : 1);
    };
    return mil::reshape(mil::rotary(x, at_tokens(in[2]), at_tokens(in[3]), interleaved), in[0].shape());
  };
}

const Operators kOperators{{"com.microsoft.MRotaryEmbedding", multimodal_rotary_embedding}};

}  // namespace
}  // namespace coreml_ep::onnx
