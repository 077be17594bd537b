// Placing short-lived blocks in one arena.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace burnish::runtime {

constexpr std::size_t kArenaAlignment = 256;

constexpr std::size_t aligned_size(std::size_t bytes) {
  return (bytes + kArenaAlignment - 1) / kArenaAlignment * kArenaAlignment;
}

/// Memory that is needed from step `first` to step `last`, both included.
struct Block {
  std::size_t bytes = 0;
  std::size_t first = 0;
  std::size_t last = 0;
};

struct MemoryPlan {
  std::vector<std::size_t> offsets;  ///< By block.
  std::size_t bytes = 0;
};

/// Blocks that are needed at the same step never overlap. It takes O(n log n) time.
MemoryPlan plan_memory(std::span<const Block> blocks);

}  // namespace burnish::runtime
