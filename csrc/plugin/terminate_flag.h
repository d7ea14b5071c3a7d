// The RunOptions::terminate of the run that the calling thread is in. ONNX Runtime shows a provider the
// options when a run starts, and does not pass them to Compute.
#pragma once

#include "plugin/api.h"

namespace coreml_ep::plugin {

void enter_run(const OrtRunOptions* options);
void leave_run();

// Null outside a run, and on the inter-op threads of the parallel execution mode.
const bool* terminate_flag();

}  // namespace coreml_ep::plugin
