// A vector of plain values that stays off the heap while it is short.
// Specialising a model makes thousands of shapes and operand lists, and may spend about 2 µs per node.
#pragma once

#include <algorithm>
#include <cstddef>
#include <initializer_list>
#include <iterator>
#include <span>
#include <type_traits>

namespace coreml_ep::mil {

template <class T, size_t kInline = 6>
class SmallVector {
  static_assert(std::is_trivially_copyable_v<T>);

 public:
  using value_type = T;

  SmallVector() = default;
  explicit SmallVector(size_t count, T value = T{}) { resize(count, value); }
  template <std::forward_iterator It>
  SmallVector(It first, It last) {
    for (; first != last; ++first) push_back(static_cast<T>(*first));
  }
  SmallVector(std::initializer_list<T> items) { append({items.begin(), items.size()}); }
  SmallVector(std::span<const T> items) { append(items); }
  SmallVector(const SmallVector& other) { append(other); }
  SmallVector& operator=(const SmallVector& other) {
    if (this == &other) return *this;
    clear();
    append(other);
    return *this;
  }
  ~SmallVector() {
    if (data_ != inline_) delete[] data_;
  }

  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  T* data() { return data_; }
  const T* data() const { return data_; }
  T* begin() { return data_; }
  T* end() { return data_ + size_; }
  const T* begin() const { return data_; }
  const T* end() const { return data_ + size_; }
  T& operator[](size_t i) { return data_[i]; }
  const T& operator[](size_t i) const { return data_[i]; }
  T& back() { return data_[size_ - 1]; }
  const T& back() const { return data_[size_ - 1]; }
  SmallVector first(size_t count) const { return std::span<const T>(data_, count); }
  SmallVector from(size_t start) const { return std::span<const T>(data_ + start, size_ - start); }
  bool contains(T value) const { return std::find(begin(), end(), value) != end(); }

  void clear() { size_ = 0; }
  void pop_back() { --size_; }
  void push_back(T value) {
    reserve(size_ + 1);
    data_[size_++] = value;
  }
  // `items` must not be part of this vector.
  void append(std::span<const T> items) {
    reserve(size_ + items.size());
    for (const T& item : items) data_[size_++] = item;
  }
  void resize(size_t count, T value = T{}) {
    reserve(count);
    while (size_ < count) data_[size_++] = value;
    size_ = count;
  }
  void insert(size_t index, T value) {
    push_back(value);
    std::rotate(begin() + index, end() - 1, end());
  }
  void erase(size_t index) {
    std::copy(begin() + index + 1, end(), begin() + index);
    pop_back();
  }

  friend bool operator==(const SmallVector& a, const SmallVector& b) {
    return std::equal(a.begin(), a.end(), b.begin(), b.end());
  }

 private:
  void reserve(size_t count) {
    if (count > capacity_) [[unlikely]]
      grow(count);
  }
  [[gnu::noinline]] void grow(size_t count) {
    capacity_ = std::max(count, 2 * capacity_);
    T* larger = new T[capacity_];
    std::copy(begin(), end(), larger);
    if (data_ != inline_) delete[] data_;
    data_ = larger;
  }

  T inline_[kInline];
  T* data_ = inline_;
  size_t size_ = 0;
  size_t capacity_ = kInline;
};

}  // namespace coreml_ep::mil
