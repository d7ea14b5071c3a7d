#include "mil/key.h"

#include <cstdlib>
#include <cstring>

#include "mil/constant.h"

namespace coreml_ep::mil {
namespace {

const uint64_t kHashMask = [] {
  const char* setting = std::getenv("ORT_COREML_HASH_BITS");
  const uint64_t bits = setting ? std::strtoull(setting, nullptr, 10) : 64;
  return bits < 64 ? (uint64_t{1} << bits) - 1 : ~uint64_t{0};
}();

}  // namespace

uint64_t hash_bytes(const void* data, size_t size) {
  const auto* bytes = static_cast<const std::byte*>(data);
  uint64_t hash = mix(1, size), word = 0;
  for (; size >= 8; size -= 8, bytes += 8) {
    std::memcpy(&word, bytes, 8);
    hash = mix(hash, word);
  }
  if (size == 0) return hash;
  word = 0;
  std::memcpy(&word, bytes, size);
  return mix(hash, word);
}

uint64_t table_hash(uint64_t hash) { return hash & kHashMask; }

void Key::add(const Type& type) {
  add(type.dtype);
  add(type.shape);
}

void Key::add(const ConstantRef& constant) {
  enum class Given : uint8_t { absent, by_content, by_id };
  if (!constant) return add(Given::absent);
  if (const std::byte* content = constant->small_data()) {
    add(Given::by_content);
    return add_bytes(content, constant->size());
  }
  add(Given::by_id);
  add(constant->id());
  constant_ids_.push_back(constant->id());
}

void Key::add_bytes(const void* data, size_t size) {
  add(size);
  const size_t start = words_.size();
  words_.resize(start + (size + 7) / 8, 0);
  if (size > 0) std::memcpy(&words_[start], data, size);
}

size_t Key::Hash::operator()(const Key& key) const {
  return table_hash(hash_bytes(key.words_.data(), key.words_.size() * sizeof(uint64_t)));
}

}  // namespace coreml_ep::mil
