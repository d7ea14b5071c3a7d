#include "runtime/capacity.h"

#include <unistd.h>

#include "runtime/cgroup.h"

namespace coreml_ep::runtime {
namespace {

struct Limit {
  size_t bytes;
  const char* owner;
};

Limit find_limit() {
  const size_t physical = static_cast<size_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
  const size_t allowed = cgroup_memory_limit().value_or(physical);
  return allowed < physical ? Limit{allowed, "container"} : Limit{physical, "machine"};
}

const Limit& limit() {
  static const Limit found = find_limit();
  return found;
}

std::string shortfall(size_t bytes) {
  return mil::text(" needs ", bytes >> 20, " MiB of memory, and this ", limit().owner, " has ",
                   limit().bytes >> 20, " MiB");
}

}  // namespace

size_t memory_limit() { return limit().bytes; }

void check_constant_fits(const mil::Type& type) {
  if (type.bytes() > limit().bytes) mil::fail("its output ", type, shortfall(type.bytes()));
}

RunCapacity::RunCapacity(const mil::Program& program) {
  const auto op = std::ranges::max_element(program.ops, {}, [](auto* op) { return op->output().count(); });
  if (op == program.ops.end()) return;
  largest_node_ = (*op)->node;
  largest_type_ = (*op)->output().type();
}

void RunCapacity::check(const cpu::Plan& plan, size_t working_bytes) const {
  size_t bytes = working_bytes;
  for (const mil::Type& type : plan.output_types()) bytes += type.bytes();
  if (bytes <= limit().bytes) return;
  const std::string_view node = plan.node_name(largest_node_);
  mil::fail("A run with these inputs", shortfall(bytes), ".",
            node.empty() ? "" : mil::text(" The largest tensor is ", largest_type_, ", from ", node, "."));
}

}  // namespace coreml_ep::runtime
