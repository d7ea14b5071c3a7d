// An exact description of something that is looked up, such as a folded constant or a packing of a weight.
// Tables compare whole keys, so a hash only ever chooses a bucket.
#pragma once

#include <bit>
#include <cstddef>
#include <memory>

#include "mil/types.h"

namespace coreml_ep::mil {

class Constant;

constexpr uint64_t mix(uint64_t seed, uint64_t value) {
  seed = (seed ^ value) * 0x9e3779b97f4a7c15 + 0x632be59bd9b4e019;
  seed = (seed ^ (seed >> 32)) * 0xd6e8feb86659fd93;
  return seed ^ (seed >> 29);
}
uint64_t hash_bytes(const void* data, size_t size);
// What a table may use of a hash. Tests set ORT_COREML_HASH_BITS to a few bits, so that collisions abound.
uint64_t table_hash(uint64_t hash);

// Key("gemm", k, n): a name for the kind of thing, then all that it depends on.
// Lists and texts carry their lengths, so different parts of the same types give different keys.
class Key {
 public:
  template <class... Parts>
  explicit Key(std::string_view kind, const Parts&... parts) {
    add(kind);
    (add(parts), ...);
  }

  template <class T>
    requires std::is_integral_v<T> || std::is_enum_v<T>
  void add(T number) {
    words_.push_back(static_cast<uint64_t>(number));
  }
  void add(double real) { add(std::bit_cast<uint64_t>(real)); }
  void add(std::string_view text) { add_bytes(text.data(), text.size()); }
  void add(std::span<const int64_t> numbers) { add_bytes(numbers.data(), numbers.size_bytes()); }
  void add(const Type& type);
  void add(
      const std::shared_ptr<Constant>& constant);  // its content if it is small, or else its id; may be null
  void add_bytes(const void* data, size_t size);

  std::span<const uint64_t> constant_ids() const { return constant_ids_; }
  friend bool operator==(const Key& a, const Key& b) { return a.words_ == b.words_; }

  struct Hash {
    size_t operator()(const Key& key) const;
  };

 private:
  SmallVector<uint64_t, 24> words_;
  SmallVector<uint64_t, 2> constant_ids_;
};

}  // namespace coreml_ep::mil
