#include "core/string_index.h"

#include <cstring>
#include <functional>
#include <utility>

namespace burnish {
namespace {

std::uint32_t hash_of(std::string_view key) {
  return static_cast<std::uint32_t>(std::hash<std::string_view>{}(key)) | (1U << 31U);
}

}  // namespace

std::string_view StringIndex::key_at(const Slot& slot) const {
  std::size_t size = 0;
  std::memcpy(&size, &text_[slot.start], sizeof size);
  return {&text_[slot.start + sizeof size], size};
}

std::size_t StringIndex::locate(std::string_view key, std::uint32_t hash) const {
  const std::size_t mask = slots_.size() - 1;
  std::size_t at = hash & mask;
  while (slots_[at].hash != 0 && (slots_[at].hash != hash || key_at(slots_[at]) != key)) {
    at = (at + 1) & mask;
  }
  return at;
}

std::optional<std::uint32_t> StringIndex::find(std::string_view key) const {
  const Slot& slot = slots_[locate(key, hash_of(key))];
  return slot.hash == 0 ? std::nullopt : std::optional(slot.value);
}

void StringIndex::insert(std::string_view key, std::uint32_t value) {
  const std::uint32_t hash = hash_of(key);
  Slot& slot = slots_[locate(key, hash)];
  if (slot.hash != 0) return;
  slot = {text_.size(), hash, value};
  const std::size_t size = key.size();
  text_.append(reinterpret_cast<const char*>(&size), sizeof size).append(key);
  if (2 * ++count_ <= slots_.size()) return;
  for (const Slot& old : std::exchange(slots_, std::vector<Slot>(2 * slots_.size()))) {
    if (old.hash != 0) slots_[locate(key_at(old), old.hash)] = old;
  }
}

}  // namespace burnish
