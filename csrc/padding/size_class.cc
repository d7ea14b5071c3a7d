#include "padding/size_class.h"

#include "mil/ops/elementwise.h"
#include "padding/rules.h"

namespace coreml_ep::padding {
namespace {

// An edit moves real positions, so it can make another probe need a further one. This seldom takes two
// rounds.
constexpr int kMaxRounds = 4;

void add_inputs(Walk& walk, const mil::Program& exact, Fit& fit) {
  for (size_t i = 0; i < exact.inputs.size(); ++i) {
    const Value real = exact.inputs[i].value;
    const mil::Port& port = walk.largest.inputs[i];
    const bool fits = real.dtype() == port.value.dtype() && real.rank() == port.value.rank() &&
                      (real.count() == 0) == (port.value.count() == 0) &&
                      std::ranges::equal(real.shape(), port.value.shape(), std::less_equal());
    if (!fits)
      throw Refusal(
          mil::text("the input ", port.name, " ", real.type(), " cannot be padded to ", port.value.type()));
    const Value input = walk.builder.input(port.name, port.value.type());
    walk.computed[{real.id(), port.value.id()}] = {input, prefix_layout(real.shape())};
    fit.inputs.push_back(real.type());
  }
}

void take_step(Walk& walk, const Match& step) {
  walk.builder.set_node(step.node);
  Site site(walk, step);
  Results results;
  try {
    results = apply_rule(site);
  } catch (const Refusal&) {
    throw;
  } catch (const mil::Error& error) {
    site.refuse(error.what());
  }
  for (size_t i = 0; i < results.size(); ++i) {
    const auto [exact, largest] = step.kind == Match::Kind::op
                                      ? Pair<Value>{site.exact().output(i), site.largest().output(i)}
                                      : step.result;
    if (results[i].value.type() != largest.type() || real_shape(results[i].layout) != exact.shape())
      site.refuse("padding gives ", results[i].value.type(), " for ", exact.type());
    walk.computed[{exact.id(), largest.id()}] = std::move(results[i]);
  }
}

void add_outputs(Walk& walk, const mil::Program& exact, const Matching& matching, Fit& fit) {
  auto computed = matching.outputs.begin();
  for (size_t i = 0; i < exact.outputs.size(); ++i) {
    const Value real = exact.outputs[i].value;
    Fit::Output& output = fit.outputs.emplace_back(Fit::Output{real.type()});
    if (real.constant()) {
      output.constant = real.constant()->bytes();
    } else if (is_given(real)) {
      output.input = std::ranges::find(exact.inputs, real, &mil::Port::value) - exact.inputs.begin();
    } else {
      const Padded& padded = walk.computed.at({computed->exact.id(), computed->largest.id()});
      ++computed;
      output.layout = padded.layout;
      // The exact program may slice an input that the largest passes on whole.
      walk.builder.output(exact.outputs[i].name,
                          is_given(padded.value) ? mil::identity(padded.value) : padded.value);
    }
  }
}

Fit take_walk(Walk& walk, const mil::Program& exact) {
  const Matching matching = match(exact, walk.largest, walk.edit_set.bridges);
  Fit fit;
  add_inputs(walk, exact, fit);
  for (const Match& step : matching.steps) take_step(walk, step);
  add_outputs(walk, exact, matching, fit);
  for (const HiddenInput& input : walk.hidden) {
    fit.hidden.push_back(input.data->bytes());
    fit.hidden_bytes.push_back(input.data->size());
  }
  return fit;
}

}  // namespace

SizeClass::SizeClass(std::shared_ptr<mil::Context> context, std::shared_ptr<const mil::Program> largest,
                     std::span<const mil::Program* const> probes)
    : context_(std::move(context)), largest_(std::move(largest)) {
  std::map<EditKey, std::vector<int>> inputs;  // which hidden input an edit reads at each probe
  bool settled = false;
  for (int round = 0; round < kMaxRounds && !settled; ++round) {
    settled = true;
    inputs.clear();
    for (const mil::Program* probe : probes) {
      Walk walk(*context_, *largest_, edit_set_);
      try {
        take_walk(walk, *probe);
      } catch (const Refusal&) {
        continue;  // other sizes of the class may still fit
      }
      // The probes before this one ran without its new edits.
      settled &= inputs.empty() || (walk.edit_set.edits.size() == edit_set_.edits.size() &&
                                    walk.edit_set.bridges == edit_set_.bridges);
      edit_set_ = std::move(walk.edit_set);
      for (const auto& [key, index] : walk.hidden_index) inputs[key].push_back(index);
    }
  }
  std::map<std::vector<int>, int> groups;
  for (const auto& [key, indices] : inputs)
    edit_set_.sharing[key] = groups.emplace(indices, groups.size()).first->second;
}

ClassProgram SizeClass::pad(const mil::Program& exact) const {
  Walk walk(*context_, *largest_, edit_set_);
  Fit fit = take_walk(walk, exact);
  return {walk.builder.finish(), std::move(fit)};
}

}  // namespace coreml_ep::padding
