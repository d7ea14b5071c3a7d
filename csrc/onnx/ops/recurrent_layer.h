// What LSTM, GRU, RNN and AttnLSTM share: their operands, the lengths in a padded batch, one step of the
// cell, and the joining of directions.
#pragma once

#include "onnx/ops/recurrent_activations.h"

namespace coreml_ep::onnx::recurrence {

// Which steps of a padded batch count. Without lengths, all do.
class Lengths {
 public:
  Lengths(Builder& b, Value lengths, int64_t steps, int64_t batch);

  Value live() const { return live_; }  // [T, B, 1], or null

  Value zero_padding(Value x) const;
  Value reversed(Value x) const;
  Value last(Value x) const;
  // A state [B, H] with zeros for the sequences that have no steps.
  Value unless_empty(Value x) const;

 private:
  Value at_steps(Value x, Value steps) const;

  int64_t steps_, batch_;
  Value lengths_, step_, live_;
};

enum class Kind : uint8_t { lstm, gru, rnn };

struct Cell {
  Kind kind;
  int64_t gates;
  std::vector<std::string> activations;  // the usual ones
  bool variant = false;                  // input_forget, or linear_before_reset
};

// The input x [T, B, I], and the operands of one direction, or of all along a first axis.
struct Layer {
  Value x, h, c, weight, recurrence, bias, memory_bias, peepholes;

  template <class Function>
  Layer map(const Function& function) const {
    Layer result = *this;
    for (Value* v : {&result.h, &result.c, &result.weight, &result.recurrence, &result.bias,
                     &result.memory_bias, &result.peepholes}) {
      if (*v) *v = function(*v);
    }
    return result;
  }
};

// Absent states and biases are zeros.
Layer read_layer(Inputs in, const Cell& cell, int64_t directions, int64_t hidden, bool batch_first);

// As in ONNX Runtime, a sequence of no steps ends in a state of zeros, whatever the initial one.
Values without_steps(const Layer& l);

Value row_at(Value x, Value step);  // x[step], which is a view if the step is a constant

// The states after one step, from the input's share of the gates.
Values next_states(const Layer& l, Value input, const Cell& cell, const RecurrentActivation* activations,
                   std::optional<float> clip);

// Joins what forward(layer of one direction, its index) gives for each direction. That function returns the
// states [T, B, H], and leaves the last cell in the layer.
Values by_direction(const Layer& all, const Lengths& lengths, bool reverse,
                    const std::function<Value(Layer&, int64_t)>& forward);

}  // namespace coreml_ep::onnx::recurrence
