// NGramHashMapping and VarlenNGramHashMapping, which give the rows of Engram's embedding tables. Each token
// is hashed with the tokens before it, once for each head of each n-gram size.
#include "mil/ops/bounds.h"
#include "mil/ops/reduction.h"
#include "mil/ops/tensor.h"
#include "onnx/claim.h"
#include "onnx/ops/operand_shapes.h"
#include "onnx/ops/packed_sequences.h"

namespace coreml_ep::onnx {
namespace {

// Gives for each token the id, or the segment, that stands `distance` places before it.
using Earlier = std::function<Value(int64_t distance)>;

struct HashOperands {
  Value multipliers, sizes, offsets, eos;  // the last two may be absent
};

// The vector x, computed from a check that no element is invalid, so that the check is not pruned.
Value unless_any(Value is_invalid, Value x, std::string_view noun) {
  const Value count = mil::reduce_sum(mil::cast(is_invalid, DType::int64), {0}, /*keep_dims=*/true);
  return x + mil::cast(mil::check_bounds(count, /*largest=*/0, noun), x.dtype());
}

Value checked_sizes(Value sizes) {
  return unless_any(mil::less(sizes, mil::like(sizes, 1)), sizes, "number of non-positive vocab_sizes");
}

// Only NGramHashMapping demands this. The packed operator lets the sums wrap.
Value checked_offsets(Value offsets, Value sizes) {
  const DType type = sizes.dtype();
  const Value room = sizes.builder().integer(type == DType::int64 ? INT64_MAX : INT32_MAX, type) - sizes;
  return unless_any(mil::logical_or(mil::less(offsets, mil::like(offsets, 0)), mil::greater(offsets, room)),
                    offsets, "number of negative or overflowing head_offsets");
}

class Hasher {
 public:
  explicit Hasher(Node& node)
      : longest_(node.require<int64_t>("max_ngram_size")),
        heads_(node.require<int64_t>("n_head_per_ngram")),
        pad_id_(node.require<int64_t>("pad_id")),
        reset_on_eos_(node.flag("reset_on_eos")),
        xor_(builder_of("BitwiseXor")(node)) {
    if (longest_ < 2 || heads_ < 1)
      node.refuse("it needs n-grams of at least two tokens, and a head for each");
    if (node.input_type(0) == DType::int64) {
      node.only_on_cpu("its hashes need 64 bits, and Core ML's integers have 32");
    } else if (pad_id_ < INT32_MIN || pad_id_ > INT32_MAX) {
      node.refuse("its pad_id is beyond int32");
    }
  }

  int64_t history() const { return longest_ - 1; }  // how many earlier tokens a hash can read
  Value padding(Value ids) const { return ids.builder().integer(pad_id_, ids.dtype()); }
  // What stands for a token before the start of a sequence or a segment.
  Value filler(const HashOperands& with) const { return with.eos ? with.eos : padding(with.sizes); }

  void check(const HashOperands& with) const {
    if (with.multipliers.rank() != 1 || with.multipliers.count() < longest_)
      fail("the multipliers ", with.multipliers.type(), " are not a vector of at least ", longest_);
    const Shape all_heads{mil::product(Ints{history(), heads_})};
    expect_shape(with.sizes, all_heads, "vocab_sizes");
    expect_shape(with.offsets, all_heads, "head_offsets");
    expect_shape(with.eos, {}, "eos_token_id");
  }

  // The hashes, along a new last axis. `segments` may be empty.
  Value operator()(const HashOperands& with, const Earlier& ids, const Earlier& segments) const {
    Builder& b = with.sizes.builder();
    const auto times_multiplier = [&](Value tokens, int64_t i) {
      return tokens * mil::slice(with.multipliers, 0, i, i + 1);
    };
    Value mix = times_multiplier(ids(0), 0), cut;
    const auto cut_where = [&](Value boundary) { cut = cut ? mil::logical_or(cut, boundary) : boundary; };
    Values mixes;
    for (int64_t distance = 1; distance < longest_; ++distance) {
      // An end of sequence or another segment hides all that is before it too.
      Value tokens = ids(distance);
      if (reset_on_eos_ && with.eos) cut_where(mil::equal(tokens, with.eos));
      if (segments) cut_where(mil::not_equal(segments(distance), segments(0)));
      if (cut) tokens = mil::select(cut, filler(with), tokens);
      mix = xor_(b, {Values{mix, times_multiplier(tokens, distance)}})[0];
      mixes.push_back(mil::unsqueeze(mix, -1));
    }
    const Value sizes = mil::reshape(checked_sizes(with.sizes), {history(), heads_});
    const Value hashes = mil::reshape(mil::floor_mod(mil::unsqueeze(mil::concat(mixes, -1), -1), sizes),
                                      followed_by(mix.shape(), with.sizes.shape()));
    return with.offsets ? hashes + with.offsets : hashes;
  }

 private:
  int64_t longest_, heads_, pad_id_;
  bool reset_on_eos_;
  Emitter xor_;
};

Emitter ngram_hash_mapping(Node& node) {
  return [hasher = Hasher(node)](Builder&, Inputs in) -> Outputs {
    const Value ids = in[0], past = in[3], segment_ids = in[6];
    HashOperands with{.multipliers = in[1], .sizes = in[2], .offsets = in[4], .eos = in[5]};
    hasher.check(with);
    if (with.offsets) with.offsets = checked_offsets(with.offsets, with.sizes);
    if (ids.rank() != 2) fail("input_ids ", ids.type(), " is not a matrix");
    const int64_t length = ids.dim(1), history = hasher.history();
    const Shape state{ids.dim(0), history};
    expect_shape(past, state, "past_ids");
    expect_shape(segment_ids, ids.shape(), "segment_ids");

    const auto shifts_of = [=](Value all) -> Earlier {
      return [=](int64_t distance) {
        return mil::slice(all, 1, history - distance, history - distance + length);
      };
    };
    const Value all = mil::concat({past ? past : mil::full(hasher.filler(with), state), ids}, 1);
    Earlier segments;
    // The past belongs to the first token's segment.
    if (segment_ids && length > 0)
      segments = shifts_of(mil::pad(segment_ids, {0, 0, history, 0}, "replicate", 0.0));
    return {hasher(with, shifts_of(all), segments), mil::slice(all, 1, length, length + history)};
  };
}

// A value for each token of some packed requests, and `past` [requests, history] for the tokens before those.
class PackedHistory {
 public:
  PackedHistory(const PackedSequences& requests, Value past, Value values)
      : requests_(requests),
        values_(values),
        history_(past.dim(1)),
        all_(mil::concat({mil::reshape(past, {past.count()}), values}, 0)) {}

  // As an Earlier.
  Value operator()(int64_t distance) const {
    if (distance == 0) return values_;
    const Value owners = requests_.owners(), starts = mil::gather(requests_.starts(), owners, 0);
    return at(owners, starts,
              mil::arange(all_.builder(), values_.count()) - static_cast<double>(distance) - starts);
  }

  // The past that each request has after so many of its tokens: [requests, n] gives [requests, n, history].
  Value pasts_after(Value counts) const {
    Builder& b = all_.builder();
    const Value positions =
        mil::unsqueeze(counts, 2) + (mil::arange(b, history_) - static_cast<double>(history_));
    return at(mil::along_axis(mil::arange(b, requests_.count()), 0, 3),
              mil::along_axis(requests_.starts(), 0, 3), positions);
  }

  Value present() const { return mil::squeeze(pasts_after(lengths()), 1); }

  // The pasts after 1, 2, ... up to `wanted` tokens, to which speculative decoding can roll back.
  Value captured(Value wanted, int64_t capacity, Value unused) const {
    const Value counts = mil::arange(all_.builder(), capacity) + 1;
    const Value pasts = pasts_after(mil::minimum(counts, lengths()));
    if (!wanted) return pasts;
    const Value is_used = mil::less_equal(counts, mil::minimum(mil::unsqueeze(wanted, 1), lengths()));
    return mil::select(mil::unsqueeze(is_used, 2), pasts, unused);
  }

 private:
  Value lengths() const { return mil::unsqueeze(requests_.ends() - requests_.starts(), 1); }

  // A position counts from the start of its request, so a negative one lies in the past.
  Value at(Value request, Value start, Value position) const {
    const Value origin = mil::select(mil::less(position, mil::like(position, 0)),
                                     (request + 1) * static_cast<double>(history_),
                                     start + static_cast<double>(requests_.count() * history_));
    return mil::gather(all_, origin + position, 0);
  }

  PackedSequences requests_;
  Value values_;
  int64_t history_;
  Value all_;  // all pasts, and then all values
};

Emitter varlen_ngram_hash_mapping(Node& node) {
  const Hasher hasher(node);
  const int64_t capacity = state_update_capacity(node, /*counts=*/9);
  const bool gives_segments = node.has_output(2);
  return [=](Builder&, Inputs in) -> Outputs {
    const Value ids = in[0], past = in[4], segment_ids = in[7], past_segments = in[8], wanted = in[9];
    const HashOperands with{.multipliers = in[1], .sizes = in[2], .offsets = in[5], .eos = in[6]};
    hasher.check(with);
    if (ids.rank() != 1) fail("input_ids ", ids.type(), " is not a vector");
    if (!segment_ids && (past_segments || gives_segments)) fail("past and present segments need segment_ids");
    const PackedSequences requests(in[3], ids.count());
    const Shape state{requests.count(), hasher.history()};
    expect_shape(past, state, "past_ids");
    expect_shape(segment_ids, ids.shape(), "segment_ids");
    expect_shape(past_segments, state, "past_segment_ids");
    expect_shape(wanted, {state[0]}, "capture_count");

    const PackedHistory tokens(requests, past ? past : mil::full(hasher.filler(with), state), ids);
    Earlier segments;
    Value present_segments;
    if (segment_ids) {
      // By default, the past belongs to the segment of the request's first token.
      const Value first = mil::gather(segment_ids, mil::unsqueeze(requests.starts(), 1), 0);
      const PackedHistory history(requests, past_segments ? past_segments : mil::broadcast_to(first, state),
                                  segment_ids);
      segments = history;
      present_segments = history.present();
    }
    return {hasher(with, tokens, segments), tokens.present(), present_segments,
            tokens.captured(wanted, capacity, hasher.padding(ids))};
  };
}

const Operators kOperators{
    {"com.microsoft.NGramHashMapping", ngram_hash_mapping},
    {"com.microsoft.VarlenNGramHashMapping", varlen_ngram_hash_mapping},
};

}  // namespace
}  // namespace coreml_ep::onnx
