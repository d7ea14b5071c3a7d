// The memory behind a program. Its values and ops are carved from one arena and freed together.
#pragma once

#include <memory_resource>

#include "mil/op_def.h"

namespace coreml_ep::mil {

struct Storage {
  Storage() = default;
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;
  ~Storage() {
    for (Var* var : vars) var->~Var();
  }

  template <class T>
  std::span<T> copy(std::span<const T> items) {
    if (items.empty()) return {};
    T* first = static_cast<T*>(arena.allocate(items.size_bytes(), alignof(T)));
    std::uninitialized_copy(items.begin(), items.end(), first);
    return {first, items.size()};
  }

  Var* new_var(const Type& type, Builder* builder) {
    Var* var = new (arena.allocate(sizeof(Var), alignof(Var))) Var{type};
    var->builder = builder;
    var->id = static_cast<int>(vars.size());
    return vars.emplace_back(var);
  }

  // Gives `op` its own copy of the arguments, with axes counted from the front and sorted.
  void assign(Op& op, const Arguments& arguments);

  std::pmr::monotonic_buffer_resource arena{size_t{16} << 10};
  std::vector<Var*> vars;
};

}  // namespace coreml_ep::mil
