// MIL's lstm in its plain form: forward, with the usual activations, and giving every step's state.
// Other recurrent layers are written out step by step.
#pragma once

#include "mil/op_def.h"

namespace coreml_ep::mil {

namespace detail {
void lstm_type(const Op& op, OutputTypes& out);
}  // namespace detail

// x [T, B, I] and states [B, H] give the sequence [T, B, H] and the last h and c. The weights [4H, I] and
// [4H, H] and the bias [4H] are constants, with the gates in the order input, forget, output, cell.
inline constexpr Def<Values(Value x, Value initial_h, Value initial_c, Value weight_ih, Value weight_hh,
                            Value bias, std::string_view direction, bool output_sequence,
                            std::string_view recurrent_activation, std::string_view cell_activation,
                            std::string_view activation)>
    lstm{"lstm",
         "x initial_h initial_c weight_ih weight_hh bias? direction output_sequence recurrent_activation "
         "cell_activation activation",
         {Domain::floats, detail::lstm_type}};

}  // namespace coreml_ep::mil
