// Runs partitions from many threads without Python or ONNX Runtime, neither of which TSan can see into.
// `make sanitize` builds and runs it. Expected values come from the plain loops below.
#include <cmath>
#include <cstdio>
#include <future>
#include <thread>

#include "runtime/session.h"

namespace coreml_ep {
namespace {

constexpr int64_t kWidth = 64;
constexpr int kThreads = 8;
constexpr int kFloat = 1, kInt64 = 7;  // ONNX's codes

float weight(int64_t row, int64_t column) { return static_cast<float>((row * 7 + column * 3) % 11 - 5) / 16; }

mil::ConstantRef make_weights() {
  std::vector<float> elements(kWidth * kWidth);
  for (int64_t i = 0; i < kWidth * kWidth; ++i) elements[i] = weight(i / kWidth, i % kWidth);
  return mil::Constant::copy_of(elements.data(), elements.size() * sizeof(float));
}

// y = softmax(w[ids] @ transpose(w)). One constant is read as it is, folded and packed.
onnx::Graph make_graph(const mil::ConstantRef& weights) {
  onnx::Graph graph;
  graph.values = {{"ids", kInt64, mil::Shape{-1}},
                  {"w", kFloat, mil::Shape{kWidth, kWidth}, true, weights},
                  {"rows", kFloat},
                  {"turned", kFloat},
                  {"scores", kFloat},
                  {"y", kFloat}};
  graph.nodes = {{"lookup", "", "Gather", 13, {1, 0}, {2}},
                 {"turn", "", "Transpose", 13, {1}, {3}},
                 {"product", "", "MatMul", 13, {2, 3}, {4}},
                 {"normalise", "", "Softmax", 13, {4}, {5}}};
  graph.inputs = {0};
  graph.outputs = {5};
  return graph;
}

std::vector<float> expected_rows() {
  std::vector<float> rows(kWidth * kWidth);
  for (int64_t i = 0; i < kWidth; ++i) {
    float total = 0;
    for (int64_t j = 0; j < kWidth; ++j) {
      float score = 0;
      for (int64_t k = 0; k < kWidth; ++k) score += weight(i, k) * weight(j, k);
      total += rows[i * kWidth + j] = std::exp(score);
    }
    for (int64_t j = 0; j < kWidth; ++j) rows[i * kWidth + j] /= total;
  }
  return rows;
}

// Calls body(i) on a thread of its own for each i, and passes on an exception.
template <class Body>
void on_threads(size_t count, const Body& body) {
  std::vector<std::future<void>> results(count);
  for (size_t i = 0; i < count; ++i) results[i] = std::async(std::launch::async, body, i);
  for (auto& result : results) result.get();
}

class Run final : public runtime::RunContext {
 public:
  explicit Run(std::vector<int64_t> ids) : ids_(std::move(ids)) {}

  runtime::Tensor input(size_t) const override {
    return {{mil::DType::int64, {std::ssize(ids_)}}, ids_.data()};
  }

  void* allocate_output(size_t, const mil::Shape& shape) const override {
    output_.resize(mil::product(shape));
    return output_.data();
  }

  cpu::HostPool pool() const override {
    return {nullptr, [](void*, void (*task)(void*, size_t), size_t count, void* data) {
              on_threads(count, [&](size_t i) { task(data, i); });
            }};
  }

  void check() const {
    static const std::vector<float> rows = expected_rows();
    if (output_.size() != ids_.size() * kWidth) mil::fail("The output has the wrong size.");
    for (size_t i = 0; i < output_.size(); ++i) {
      const float wanted = rows[ids_[i / kWidth] * kWidth + i % kWidth];
      if (!(std::abs(output_[i] - wanted) < 1e-5F)) mil::fail("Got ", output_[i], " for ", wanted, ".");
    }
  }

 private:
  std::vector<int64_t> ids_;
  mutable std::vector<float> output_;
};

void run_and_check(runtime::Partition& partition, size_t length) {
  std::vector<int64_t> ids(length);
  for (size_t i = 0; i < length; ++i) ids[i] = static_cast<int64_t>((i * 5 + length) % kWidth);
  const Run run(std::move(ids));
  partition.run(run);
  run.check();
}

void run_bad_index(runtime::Partition& partition) {
  try {
    partition.run(Run(std::vector<int64_t>(3000, kWidth)));
  } catch (const mil::Error& error) {
    if (std::string_view(error.what()).starts_with("lookup")) return;
    throw;
  }
  mil::fail("An index out of range went unnoticed.");
}

std::shared_ptr<runtime::Session> open_session(const mil::ConstantRef& weights) {
  const runtime::Options options(runtime::OptionList{{"Backend", "CPU"}});
  auto session = std::make_shared<runtime::Session>(options, /*inspect=*/false, cpu::Denormals::keep,
                                                    [](auto, const std::string&) {});
  session->compile(make_graph(weights));
  return session;
}

void test_shapes_change_while_others_run_fail_and_report() {
  const auto session = open_session(make_weights());
  runtime::Partition& partition = *session->partitions()[0].partition;
  on_threads(kThreads, [&](size_t thread) {
    for (size_t i = 0; i < 100; ++i) {
      run_and_check(partition, (thread * 53 + i * 7) % 400);
      if (i % 25 == thread) run_bad_index(partition);
      if (i % 10 == 0) partition.start_profile();
      if (i % 10 == 5) partition.finish_profile();
      for (const auto& shape : partition.shapes().entries()) shape->counter.read();
    }
  });
  if (partition.counts().runs != int64_t{kThreads} * 100) mil::fail("Runs were miscounted.");
  if (partition.shapes().evicted() == 0) mil::fail("No plan was evicted.");
}

void test_sessions_share_a_weight_and_are_found_by_token() {
  const mil::ConstantRef weights = make_weights();
  on_threads(kThreads, [&](size_t thread) {
    for (size_t i = 0; i < 10; ++i) {
      const auto session = open_session(weights);
      session->publish(std::to_string(thread));
      run_and_check(*session->partitions()[0].partition, 1 + i * 30);
      if (runtime::Session::claim(std::to_string(thread)) != session)
        mil::fail("A token found another session.");
    }
  });
}

}  // namespace
}  // namespace coreml_ep

int main() {
  try {
    coreml_ep::test_shapes_change_while_others_run_fail_and_report();
    coreml_ep::test_sessions_share_a_weight_and_are_found_by_token();
  } catch (const std::exception& error) {
    std::puts(error.what());
    return 1;
  }
  std::puts("The native concurrency tests pass.");
}
