#include "runtime/linker.h"

#include <algorithm>

#include "core/fail.h"
#include "runtime/schedule.h"

namespace burnish::runtime {

const Linker::Linked& Linker::link(const Segment& segment, const Sizes& sizes) {
  wanted_.clear();
  for (const Dim symbol : segment.symbols) wanted_.push_back(evaluate(symbol, sizes));
  std::list<Linked>& kept = kept_[&segment];
  if (const auto found = std::ranges::find(kept, wanted_, &Linked::sizes); found != kept.end()) {
    kept.splice(kept.begin(), kept, found);
    return kept.front();
  }

  const Schedule schedule(segment, sizes);
  const bool is_lent = lent_.data() != nullptr;
  if (is_lent && lent_.size() < schedule.arena_bytes()) {
    fail("the activation memory has {} bytes, but this run needs {}; supply more", lent_.size(),
         schedule.arena_bytes());
  }
  if (!is_lent && !arena_.holds(schedule.arena_bytes())) {
    arena_.data.reset();
    for (auto& entry : kept_) entry.second.clear();
    arena_.grow(backend_, schedule.arena_bytes(), expected_bytes_);
  }
  std::vector<backend::Call> calls = schedule.calls(is_lent ? lent_.data() : arena_.data.get());
  Linked linked{wanted_,
                {},
                probe_ == nullptr
                    ? backend_.link(calls, sizes, options_)
                    : probe_->link({segment, sizes, std::move(calls), schedule.steps(), options_})};
  for (const ir::Type& output : segment.outputs) {
    linked.output_shapes.push_back(evaluate(output.shape, sizes));
  }
  kept.push_front(std::move(linked));
  if (kept.size() > kMostShapes) kept.pop_back();
  return kept.front();
}

void Linker::lend(std::span<std::byte> memory) {
  arena_ = {};
  kept_.clear();
  lent_ = memory;
}

}  // namespace burnish::runtime
