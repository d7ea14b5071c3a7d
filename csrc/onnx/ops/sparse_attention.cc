// SparseAttention, as in Phi-3-small: causal attention to a KV cache, where a layout says which blocks of
// keys each block of queries sees. The heads take the layouts in turn. A layout becomes a bias on the scores.
#include "onnx/ops/sparse_attention.h"

#include <cmath>

#include "mil/ops/bounds.h"
#include "mil/ops/kv_cache.h"
#include "mil/ops/reduction.h"
#include "mil/ops/rotary.h"
#include "mil/ops/tensor.h"
#include "onnx/ops/attention.h"

namespace coreml_ep::onnx {
namespace {

using enum BlockSparse::Input;

Value within(Value x, int64_t largest, std::string_view noun) {
  return mil::cast(mil::check_bounds(mil::cast(x, DType::int64), largest, noun), DType::int32);
}

// Layouts in compressed sparse rows (CSR) as bool [layouts, query blocks, key blocks].
Value expand_layouts(Value row_starts, Value columns) {
  Builder& b = columns.builder();
  const int64_t layouts = columns.dim(0), entries = columns.dim(1), blocks = row_starts.dim(1) - 1;
  const Value zero = like(columns, 0), one = like(columns, 1);
  const Value starts = within(row_starts, entries, "start of a layout's row");
  const Value counts = within(slice(starts, 1, 1, blocks + 1) - slice(starts, 1, 0, blocks), entries,
                              "length of a layout's row");

  // An entry lies in the last row that starts at or before it. Padding goes to a spare cell at the end.
  const Value marks = mil::scatter_along_axis(full(zero, {layouts, entries + 1}), starts,
                                              full(one, starts.shape()), 1, "add");
  const Value rows = slice(mil::cumsum(marks, 1, /*exclusive=*/false, /*reverse=*/false), 1, 0, entries) - 1;
  const Value used = mil::logical_and(mil::greater_equal(rows, zero), mil::less(rows, like(rows, blocks)));
  const Value cells = rows * blocks + within(mil::select(used, columns, zero), blocks - 1, "block column");
  const Value listed = mil::scatter_along_axis(full(zero, {layouts, blocks * blocks + 1}),
                                               mil::select(used, cells, like(cells, blocks * blocks)),
                                               full(one, columns.shape()), 1, "update");
  const Value table = mil::reshape(slice(listed, 1, 0, blocks * blocks), {layouts, blocks, blocks});

  // ONNX Runtime takes a row or a layout with as many blocks as a dense one for dense, whichever they are.
  const int64_t triangle = blocks * (blocks + 1) / 2;
  const Value dense =
      mil::logical_or(mil::equal(counts, arange(b, blocks) + 1),
                      mil::greater_equal(slice(starts, 1, blocks, blocks + 1), like(starts, triangle)));
  return mil::logical_or(mil::equal(table, one), unsqueeze(dense, 2));
}

class SparseAttention {
 public:
  explicit SparseAttention(Node& node)
      : heads_(node.require<int64_t>("num_heads")),
        groups_(node.require<int64_t>("kv_num_heads")),
        block_(node.require<int64_t>("sparse_block_size")),
        scale_(node.real("scale", 0)),
        rotary_(node.integer("do_rotary", 0) == 1),
        interleaved_(node.integer("rotary_interleaved", 0) == 1) {
    node.needs_value(kTotalLength);
    for (const int64_t size : {heads_, groups_, block_}) {
      if (size < 1 || size > INT32_MAX) node.refuse("its number of heads or its block size is ", size);
    }
    if (rotary_ && !(node.has_input(kCos) && node.has_input(kSin))) node.refuse("it rotates without tables");
    if (node.has_input(kKey) != node.has_input(kValue)) node.refuse("it has only one of key and value");
  }

  Outputs operator()(Builder& b, Inputs in) const {
    auto [query, key, value] = grouped_heads(in[kQuery], in[kKey], in[kValue], heads_, groups_);
    const int64_t batch = query.dim(0), length = query.dim(1), total = in[kTotalLength].integer();
    check_shapes(in, key, total);
    if (query.count() == 0)
      return {mil::reshape(query, {batch, length, heads_ * query.dim(3)}), in[kPastKey], in[kPastValue]};

    // The runtime may have rounded the total up past the layouts' end.
    const int64_t rows = std::min(total, (in[kRowStarts].dim(1) - 1) * block_);
    // An entry of a first prompt may be shorter than the queries, and then has padding after it.
    const Value lengths = within(in[kLengths], rows, "length of the keys");
    const Value starts = total == length ? full(like(lengths, 0), {batch})
                                         : within(lengths - length, rows, "length of the past");
    const Value positions = unsqueeze(starts, 1) + arange(b, length);
    if (rotary_) {
      const auto table = [&](size_t i) {
        expect_rank(in[i], 2, "a rotary table");
        return unsqueeze(mil::gather(in[i], positions, 0), 2);
      };
      query = mil::rotary(query, table(kCos), table(kSin), interleaved_);
      key = mil::rotary(key, table(kCos), table(kSin), interleaved_);
    }
    const Value keys = write_rows(in[kPastKey], move_axis(key, 2, 1), starts, /*axis=*/2);
    const Value values = write_rows(in[kPastValue], move_axis(value, 2, 1), starts, /*axis=*/2);

    const Sight sight =
        sight_of(expand_layouts(in[kRowStarts], in[kColumns]), positions, rows, query.dtype());
    if (sight.blind) query = mil::select(sight.blind, like(query, 0), query);
    const double scale = scale_ != 0 ? scale_ : 1 / std::sqrt(static_cast<double>(query.dim(3)));
    const Value y = mil::cached_attention(query, keys, values, starts, lengths, sight.bias, /*sink=*/{},
                                          /*key_scale=*/{}, /*value_scale=*/{}, rows, scale, /*softcap=*/0,
                                          /*causal=*/true, /*window=*/0, /*slides_on=*/false);
    return {mil::reshape(y, {batch, length, heads_ * y.dim(3)}), keys, values};
  }

 private:
  // A query whose layout hides every key weighs them all equally, as one of zeros without a bias does.
  struct Sight {
    Value bias;   // [B, H or 1, S, rows]
    Value blind;  // [B, S, H or 1, 1], or null if no query can be
  };

  Sight sight_of(Value layouts, Value positions, int64_t rows, DType dtype) const {
    Builder& b = layouts.builder();
    const int64_t blocks = mil::ceil_div(rows, block_),
                  turns = layouts.dim(0) > 1 ? heads_ / layouts.dim(0) : 1;
    const Value block = arange(b, blocks);
    const Value seen = mil::logical_and(slice(slice(layouts, 1, 0, blocks), 2, 0, blocks),
                                        mil::less_equal(block, unsqueeze(block, 1)));
    const Value sees_any = mil::reduce_max(mil::cast(seen, DType::int32), {2}, /*keep_dims=*/true);
    const Value blind = mil::equal(sees_any, like(sees_any, 0));
    const Value bias =
        mil::select(mil::logical_or(seen, blind), b.scalar(dtype, 0), b.scalar(dtype, kMasked));

    const Value own_block = mil::floor_div(positions, like(positions, block_));
    const auto by_query = [&](Value table) {  // [B, S, H or 1, columns]
      return mil::tile(mil::gather(move_axis(table, 0, 1), own_block, 0), {1, 1, turns, 1});
    };
    const Value by_block = move_axis(by_query(bias), 2, 1);
    Shape shape = by_block.shape();
    const int64_t repeats = std::min(block_, rows);
    shape[3] *= repeats;
    const Value by_key = mil::reshape(mil::tile(unsqueeze(by_block, 4), {1, 1, 1, 1, repeats}), shape);
    const bool all_see = blind.constant() && !blind.ints().contains(1);
    return {slice(by_key, 3, 0, rows), all_see ? Value() : by_query(blind)};
  }

  void check_shapes(Inputs in, Value key, int64_t total) const {
    const Value starts = in[kRowStarts], columns = in[kColumns], past = in[kPastKey];
    expect_rank(past, 4, "the past");
    const int64_t batch = in[kQuery].dim(0), length = in[kQuery].dim(1);
    if (key.shape().first(2) != Shape{batch, length} || in[kLengths].shape() != Shape{batch}) {
      fail("the keys ", key.shape(), " or their lengths ", in[kLengths].shape(), " do not fit the queries ",
           in[kQuery].shape());
    }
    if (total < length || total > past.dim(2))
      fail("total_sequence_length is ", total, ", with ", length, " new tokens and room for ", past.dim(2));
    if (starts.rank() != 2 || columns.rank() != 2 || starts.dim(0) != columns.dim(0) || starts.dim(0) < 1 ||
        starts.dim(1) < 2 || heads_ % starts.dim(0) != 0) {
      fail("block_row_indices ", starts.shape(), " and block_col_indices ", columns.shape(),
           " are no layouts for ", heads_, " heads");
    }
    if (length > (starts.dim(1) - 1) * block_)
      fail("layouts of ", starts.dim(1) - 1, " blocks are too small for ", length, " tokens");
  }

  int64_t heads_, groups_, block_;
  float scale_;
  bool rotary_, interleaved_;
};

const Operators kOperators{
    {"com.microsoft.SparseAttention", [](Node& node) { return SparseAttention(node); }}};

}  // namespace
}  // namespace coreml_ep::onnx
