// A packed table is the same at every size. Only its indices have padding.
#include "mil/ops/coded_tables.h"

#include "padding/rules.h"

namespace coreml_ep::padding {
namespace {

Results gather_packed(Site& site) {
  const Padded indices = site.as_is(1);
  const Value rows =
      site.emit({site.fixed(0), site.filled(indices, mil::iota(0, indices.value.rank()), 0)})[0];
  Layout layout = indices.layout;
  layout.push_back(prefix_layout(rows.shape()).back());
  return {{rows, layout}};
}

const Rules kRules{{&mil::gather_packed, gather_packed}};

}  // namespace
}  // namespace coreml_ep::padding
