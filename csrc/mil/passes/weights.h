// Rewrites of weights that pay only if nothing else reads the values between. Unlike the rules they need use
// counts, so they run once a program is complete.
#pragma once

#include "mil/builder.h"

namespace coreml_ep::mil {

// The program is still in its builder. It is pruned before and after.

// A constant scale or shift for each channel, as a batch norm leaves, joins the convolution before it.
void fold_channel_scales(Program& program);

// Projections of one value into the queries, keys and values of an attention become one wider product.
void merge_projections(Builder& b, Program& program);

}  // namespace coreml_ep::mil
