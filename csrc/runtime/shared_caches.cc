#include "runtime/shared_caches.h"

#include <cstring>

#include "mil/ops/kv_cache.h"

namespace coreml_ep::runtime {

std::vector<SharedCaches::Cache> SharedCaches::find(const mil::Program& program) {
  std::vector<Cache> caches;
  for (size_t output = 0; output < program.outputs.size(); ++output) {
    const mil::Op* op = program.outputs[output].value.from(mil::extend_cache);
    if (!op) continue;
    const auto past = std::ranges::find(program.inputs, (*op)[1], &mil::Port::value);
    if (past == program.inputs.end() || past->value.type() != op->output().type()) continue;
    caches.push_back(
        {static_cast<size_t>(past - program.inputs.begin()), output, past->value.type(), (*op)[0].dim(2)});
  }
  return caches;
}

bool SharedCaches::can_occur_in(const mil::Program& program) { return !find(program).empty(); }

SharedCaches::SharedCaches(mil::Program program, mil::Context& context) : caches_(find(program)) {
  std::vector<mil::Port> kept_rows;
  for (const Cache& cache : caches_)
    kept_rows.push_back({"kept", (*program.outputs[cache.output].value.producer())[2]});
  program.outputs = std::move(kept_rows);
  program.prune();
  first_new_rows_.emplace(std::move(program), context);
}

void SharedCaches::restore(std::span<const void* const> bound, std::span<const void* const> inputs,
                           std::span<void* const> outputs) const {
  std::vector<std::vector<int32_t>> firsts;
  std::vector<void*> results;
  for (const Cache& cache : caches_) results.push_back(firsts.emplace_back(cache.type.shape[0]).data());
  first_new_rows_->run(inputs, results, mil::allocate(first_new_rows_->arena_bytes()).get());

  for (size_t i = 0; i < caches_.size(); ++i) {
    const auto& [input, output, type, new_rows] = caches_[i];
    if (bound[input] != outputs[output] || inputs[input] == bound[input]) continue;
    const int64_t heads = type.shape[1], rows = type.shape[2],
                  row_bytes = type.shape[3] * mil::size_of(type.dtype);
    for (int64_t head = 0; head < type.shape[0] * heads; ++head) {
      const auto put_back = [&](int64_t begin, int64_t end) {
        const int64_t offset = (head * rows + begin) * row_bytes;
        std::memcpy(static_cast<std::byte*>(outputs[output]) + offset,
                    static_cast<const std::byte*>(inputs[input]) + offset, (end - begin) * row_bytes);
      };
      const int64_t first = std::clamp<int64_t>(firsts[i][head / heads], 0, rows - new_rows);
      put_back(0, first);  // which fp16 may have rounded
      put_back(first + new_rows, rows);
    }
  }
}

}  // namespace coreml_ep::runtime
