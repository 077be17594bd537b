// A map from strings to small numbers, in two flat arrays. A standard map scatters its nodes over
// the heap, which slows each step of a pass as the graph outgrows the cache.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace burnish {

class StringIndex {
 public:
  std::optional<std::uint32_t> find(std::string_view key) const;
  /// Does nothing if the key is there already.
  void insert(std::string_view key, std::uint32_t value);

 private:
  struct Slot {
    std::size_t start = 0;   // Of the key in `text_`, where its size comes first.
    std::uint32_t hash = 0;  // 0 in a free slot.
    std::uint32_t value = 0;
  };

  /// The slot that holds the key, or the free one where it belongs.
  std::size_t locate(std::string_view key, std::uint32_t hash) const;
  std::string_view key_at(const Slot& slot) const;

  std::string text_;
  std::vector<Slot> slots_ = std::vector<Slot>(16);
  std::size_t count_ = 0;
};

}  // namespace burnish
