// The inner loops of linear attention: one head of one sequence, through all of its tokens.
#pragma once

#include <cstdint>

namespace coreml_ep::cpu {

struct HeadRecurrence {
  // One token's numbers, and the distance to the next token's.
  template <class T>
  struct Rows {
    T* first;
    int64_t stride;
  };

  const float* state;  // [key_size, value_size]
  float* last_state;   // may be the same memory
  Rows<const float> queries, key, value;
  Rows<const float> decay;  // factors, not logarithms
  int64_t decay_step;       // 1 for a factor for each row of the state, 0 for one for all
  Rows<const float> beta;   // null for an update that is just the value
  Rows<float> outputs;
  Rows<float> updates;  // may be null
  int64_t tokens;       // at least 1
  int64_t key_size, value_size;
  int64_t readers;  // adjacent query heads, and as many adjacent outputs
  float scale;
  float* scratch;  // key_size * kStripColumns floats
};

// The most columns of the state that the kernel works on at a time.
inline constexpr int64_t kStripColumns = 64;

struct LinearAttentionKernels {
  void (*run_head)(const HeadRecurrence& head);
};

}  // namespace coreml_ep::cpu
