#include "runtime/memory_plan.h"

#include <algorithm>
#include <functional>
#include <limits>
#include <map>
#include <numeric>
#include <queue>
#include <set>
#include <tuple>
#include <utility>

#include "core/fail.h"

namespace burnish::runtime {
namespace {

using std::size_t;

/// A best-fit allocator of offsets, which joins neighbouring holes.
class Heap {
 public:
  size_t take(size_t bytes) {
    if (const auto best = by_size_.lower_bound({bytes, 0}); best != by_size_.end()) {
      const auto [size, offset] = *best;
      remove_hole(offset);
      if (size > bytes) add_hole(offset + bytes, size - bytes);
      return offset;
    }
    if (bytes > std::numeric_limits<size_t>::max() / 2 - top_) {
      fail<OutOfMemoryError>("the activations need more memory than exists; use smaller inputs");
    }
    const size_t offset = top_;
    top_ += bytes;
    peak_ = std::max(peak_, top_);
    return offset;
  }

  void release(size_t offset, size_t bytes) {
    if (by_offset_.contains(offset + bytes)) bytes += remove_hole(offset + bytes);
    if (auto before = by_offset_.lower_bound(offset); before != by_offset_.begin()) {
      const auto [start, size] = *--before;
      if (start + size == offset) {
        bytes += remove_hole(start);
        offset = start;
      }
    }
    if (offset + bytes == top_) {
      top_ = offset;
    } else {
      add_hole(offset, bytes);
    }
  }

  size_t peak() const { return peak_; }

 private:
  void add_hole(size_t offset, size_t bytes) {
    by_offset_.emplace(offset, bytes);
    by_size_.emplace(bytes, offset);
  }

  size_t remove_hole(size_t offset) {
    const size_t bytes = by_offset_.extract(offset).mapped();
    by_size_.erase({bytes, offset});
    return bytes;
  }

  std::map<size_t, size_t> by_offset_;
  std::set<std::pair<size_t, size_t>> by_size_;
  size_t top_ = 0;
  size_t peak_ = 0;
};

}  // namespace

MemoryPlan plan_memory(std::span<const Block> blocks) {
  std::vector<size_t> order(blocks.size());
  std::iota(order.begin(), order.end(), 0);
  // Of the blocks that start together, the longest-lived goes lowest, so it splits no hole later.
  std::ranges::sort(order, [&](size_t a, size_t b) {
    return std::tie(blocks[a].first, blocks[b].last, a) <
           std::tie(blocks[b].first, blocks[a].last, b);
  });

  MemoryPlan plan{.offsets = std::vector<size_t>(blocks.size())};
  Heap heap;
  using Expiry = std::pair<size_t, size_t>;  // A block's last step, and the block.
  std::priority_queue<Expiry, std::vector<Expiry>, std::greater<>> live;
  for (const size_t index : order) {
    const Block& block = blocks[index];
    if (block.bytes == 0) continue;
    for (; !live.empty() && live.top().first < block.first; live.pop()) {
      const size_t expired = live.top().second;
      heap.release(plan.offsets[expired], aligned_size(blocks[expired].bytes));
    }
    plan.offsets[index] = heap.take(aligned_size(block.bytes));
    live.emplace(block.last, index);
  }
  plan.bytes = heap.peak();
  return plan;
}

}  // namespace burnish::runtime
