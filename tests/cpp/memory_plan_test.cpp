#include "runtime/memory_plan.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

namespace burnish::runtime::memory_plan_cases {
namespace {

TEST(MemoryPlan, AChainNeedsTwoBlocks) {
  std::vector<Block> blocks;
  for (size_t step = 0; step < 100000; ++step) blocks.push_back({1000, step, step + 1});
  EXPECT_EQ(plan_memory(blocks).bytes, 2048);
}

TEST(MemoryPlan, NeighbouringHolesJoin) {
  const std::vector<Block> blocks{{256, 0, 1}, {256, 0, 1}, {256, 1, 3}, {512, 2, 3}};
  EXPECT_EQ(plan_memory(blocks).bytes, 768);
}

TEST(MemoryPlan, EmptyBlocksTakeNothing) {
  const std::vector<Block> blocks{{0, 0, 5}, {0, 1, 2}};
  EXPECT_EQ(plan_memory(blocks).bytes, 0);
}

TEST(MemoryPlan, RandomLiveBlocksNeverOverlap) {
  constexpr size_t kSteps = 60;
  for (unsigned seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    std::vector<Block> blocks;
    std::vector<size_t> demand(2 * kSteps);
    for (int i = 0; i < 80; ++i) {
      const size_t first = random() % kSteps;
      const Block block{1 + random() % 20000, first, first + random() % 12};
      blocks.push_back(block);
      for (size_t step = first; step <= block.last; ++step)
        demand[step] += aligned_size(block.bytes);
    }
    const MemoryPlan plan = plan_memory(blocks);
    EXPECT_LE(plan.bytes, 2 * std::ranges::max(demand)) << seed;
    for (size_t a = 0; a < blocks.size(); ++a) {
      ASSERT_EQ(plan.offsets[a] % kArenaAlignment, 0);
      ASSERT_LE(plan.offsets[a] + blocks[a].bytes, plan.bytes);
      for (size_t b = 0; b < a; ++b) {
        if (blocks[a].last < blocks[b].first || blocks[b].last < blocks[a].first) continue;
        ASSERT_TRUE(plan.offsets[a] + blocks[a].bytes <= plan.offsets[b] ||
                    plan.offsets[b] + blocks[b].bytes <= plan.offsets[a])
            << seed;
      }
    }
  }
}

}  // namespace
}  // namespace burnish::runtime::memory_plan_cases
