#include "cpu/memory.h"

namespace coreml_ep::cpu {
namespace {

using Space = Place::Space;

size_t padded(size_t bytes) { return (bytes + 63) / 64 * 64; }

class Arena {
 public:
  size_t size() const { return size_; }

  size_t take(size_t bytes) {
    bytes = padded(bytes);
    auto gap =
        std::ranges::find_if(gaps_, [&](const Gap& g) { return g.end - g.begin >= bytes || g.end == size_; });
    const size_t offset = gap == gaps_.end() ? size_ : gap->begin;
    if (gap != gaps_.end()) {
      gap->begin += bytes;
      if (gap->begin >= gap->end) gaps_.erase(gap);
    }
    size_ = std::max(size_, offset + bytes);
    return offset;
  }

  void give_back(size_t offset, size_t bytes) {
    if (bytes == 0) return;
    auto gap = gaps_.insert(std::ranges::lower_bound(gaps_, offset, {}, &Gap::begin),
                            {offset, offset + padded(bytes)});
    if (gap != gaps_.begin() && gap[-1].end == gap->begin) gap = join(gap - 1);
    if (gap + 1 != gaps_.end() && gap->end == gap[1].begin) join(gap);
  }

 private:
  struct Gap {
    size_t begin, end;
  };

  std::vector<Gap>::iterator join(std::vector<Gap>::iterator first) {
    first->end = first[1].end;
    return gaps_.erase(first + 1) - 1;
  }

  std::vector<Gap> gaps_;  // in address order
  size_t size_ = 0;
};

class Planner {
 public:
  Planner(const mil::Program& program, std::vector<Task>& tasks)
      : program_(program),
        tasks_(tasks),
        views_(program.value_count()),
        last_read_(program.value_count(), kFreed) {
    plan_.places.resize(program.value_count());
  }

  MemoryPlan plan() && {
    for (size_t i = 0; i < program_.inputs.size(); ++i) {
      plan_.places[program_.inputs[i].value.id()] = {Space::input, static_cast<int>(i)};
    }
    find_lifetimes();
    place_outputs();
    for (size_t time = 0; time < tasks_.size(); ++time) {
      if (!tasks_[time].skipped) place(tasks_[time], static_cast<int>(time));
    }
    for (const mil::Port& port : program_.outputs) resolve(port.value);
    plan_.arena_bytes = arena_.size();
    return std::move(plan_);
  }

 private:
  static constexpr int kFreed = -1;

  struct View {
    Value owner;  // null for a value with memory of its own
    size_t offset = 0;
  };

  Value owner(Value value) const { return views_[value.id()].owner ? views_[value.id()].owner : value; }

  void find_lifetimes() {
    for (size_t time = 0; time < tasks_.size(); ++time) {
      Task& task = tasks_[time];
      task.skipped = task.step.view.has_value();
      if (task.step.view) {
        views_[task.op->output().id()] = {owner(task.inputs[0]),
                                          views_[task.inputs[0].id()].offset + *task.step.view};
        continue;
      }
      for (const Value output : task.op->outputs) last_read_[output.id()] = static_cast<int>(time);
      for (const Value input : task.inputs) {
        if (input) last_read_[owner(input).id()] = static_cast<int>(time);
      }
    }
  }

  // A value that fills an output is computed straight into it.
  void place_outputs() {
    for (size_t i = 0; i < program_.outputs.size(); ++i) {
      const Value value = program_.outputs[i].value, source = owner(value);
      last_read_[source.id()] = static_cast<int>(tasks_.size());
      Place& place = plan_.places[source.id()];
      if (source.producer() && place.space == Space::none && source.type().bytes() == value.type().bytes()) {
        place = {Space::output, static_cast<int>(i)};
      }
    }
  }

  void resolve(Value value) {
    const Value source = owner(value);
    Place& place = plan_.places[source.id()];
    if (place.space == Space::none && source.constant()) {
      place = {Space::constant, static_cast<int>(plan_.constants.size())};
      plan_.constants.push_back(source.constant()->bytes());
    }
    plan_.places[value.id()] = {place.space, place.index, place.offset + views_[value.id()].offset};
  }

  bool dies(Value source, int time) const {
    return last_read_[source.id()] == time && plan_.places[source.id()].space == Space::arena;
  }

  // An operand that the step may overwrite and that nothing else shares, here or later.
  Value spare_operand(const Task& task, int time) const {
    const auto allowed = [&](size_t i) { return i < 32 && (task.step.overwrite >> i & 1); };
    const size_t bytes = task.op->output().type().bytes();
    for (size_t i = 0; i < task.inputs.size(); ++i) {
      if (!allowed(i) || !task.inputs[i]) continue;
      const Value source = owner(task.inputs[i]);
      bool spare =
          dies(source, time) && source.type().bytes() == bytes && task.inputs[i].type().bytes() == bytes;
      for (size_t j = 0; spare && j < task.inputs.size(); ++j) {
        const Value other = task.inputs[j];
        spare = !other || owner(other) != source || (other == task.inputs[i] && allowed(j));
      }
      if (spare) return source;
    }
    return {};
  }

  void place(Task& task, int time) {
    for (const Value input : task.inputs) {
      if (input) resolve(input);
    }
    for (const Value output : task.op->outputs) {
      Place& place = plan_.places[output.id()];
      if (place.space != Space::none) continue;
      if (const Value spare = output == task.op->output() ? spare_operand(task, time) : Value()) {
        place = plan_.places[spare.id()];
        last_read_[spare.id()] = kFreed;
      } else {
        place = {Space::arena, 0, arena_.take(output.type().bytes())};
      }
    }
    if (task.step.scratch_bytes > 0) {
      task.scratch_offset = arena_.take(task.step.scratch_bytes);
      arena_.give_back(task.scratch_offset, task.step.scratch_bytes);
    }
    const auto free_if_dead = [&](Value value) {
      if (!value || !dies(owner(value), time)) return;
      arena_.give_back(plan_.places[owner(value).id()].offset, owner(value).type().bytes());
      last_read_[owner(value).id()] = kFreed;
    };
    std::ranges::for_each(task.inputs, free_if_dead);
    std::ranges::for_each(task.op->outputs, free_if_dead);
  }

  const mil::Program& program_;
  std::vector<Task>& tasks_;
  std::vector<View> views_;     // by value
  std::vector<int> last_read_;  // by owner
  Arena arena_;
  MemoryPlan plan_;
};

}  // namespace

MemoryPlan plan_memory(const mil::Program& program, std::vector<Task>& tasks) {
  return Planner(program, tasks).plan();
}

}  // namespace coreml_ep::cpu
