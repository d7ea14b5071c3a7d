// A batch of sequences of different lengths, whose tokens lie one after another along one axis.
// The lengths are data, so one program serves every way to divide the tokens.
#pragma once

#include "onnx/node.h"

namespace coreml_ep::onnx {

class PackedSequences {
 public:
  // `offsets` holds each start and then the last end. A run fails unless they rise from 0 to `tokens`.
  PackedSequences(Value offsets, int64_t tokens);

  int64_t count() const { return offsets_.count() - 1; }
  // These are int32.
  Value offsets() const { return offsets_; }
  Value starts() const;
  Value ends() const;
  Value owners() const;  // for each token, the index of its sequence

  // Of x [tokens, width], the first wanted[i] rows of sequence i, as [count, capacity, width].
  // The other rows are zeros.
  Value first_rows(Value x, Value wanted, int64_t capacity) const;

 private:
  Value offsets_;
  int64_t tokens_;
};

// For speculative decoding, an operator can show how the first tokens of each sequence changed its state.
// This reads how many at most. The input `counts` has the number for each sequence.
int64_t state_update_capacity(Node& node, size_t counts);

}  // namespace coreml_ep::onnx
