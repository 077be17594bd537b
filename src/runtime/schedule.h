// A segment at one shape: the steps that have work, and where their memory lies.
#pragma once

#include <cstddef>
#include <utility>
#include <vector>

#include "runtime/memory_plan.h"
#include "runtime/module.h"

namespace burnish::runtime {

class Schedule {
 public:
  Schedule(const Segment& segment, const Sizes& sizes);

  std::size_t arena_bytes() const { return plan_.bytes; }

  /// Each is a position among the segment's steps, and the choice that suits these sizes.
  const std::vector<std::pair<std::size_t, const Layer*>>& steps() const { return steps_; }

  /// Their ports number the inputs first, and then the outputs.
  std::vector<backend::Call> calls(void* arena) const;

 private:
  const Segment& segment_;
  std::vector<std::pair<std::size_t, const Layer*>> steps_;
  /// One for each buffer, and then one for the workspace of each of `steps_`.
  std::vector<Block> blocks_;
  MemoryPlan plan_;
};

}  // namespace burnish::runtime
