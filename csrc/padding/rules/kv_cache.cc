// The rows of a KV cache beyond each sequence's length.
#include "mil/ops/kv_cache.h"

#include "padding/rules.h"

namespace coreml_ep::padding {
namespace {

Results clear_tail(Site& site) {
  const Layout layout = prefix_layout(site.exact()[0].shape());
  return {{site.emit({site.arranged(0, layout).value, site.arranged(1, {layout[0]}).value})[0], layout}};
}

const Rules kRules{{&mil::clear_tail, clear_tail}};

}  // namespace
}  // namespace coreml_ep::padding
