#include "runtime/schedule.h"

#include <algorithm>

#include "core/tensor.h"
#include "kernel/merge_steps.h"

namespace burnish::runtime {
namespace {

/// The choice that was tuned nearest to this much work.
const Layer& nearest(const std::vector<Layer>& layers, int64_t work) {
  return *std::ranges::min_element(layers, {}, [&](const Layer& layer) {
    return static_cast<double>(std::max(layer.work, work)) /
           static_cast<double>(std::max<int64_t>(std::min(layer.work, work), 1));
  });
}

}  // namespace

Schedule::Schedule(const Segment& segment, const Sizes& sizes)
    : segment_(segment), blocks_(segment.program.buffers.size()) {
  const kernel::Program& program = segment.program;
  std::vector<int64_t> elements;
  elements.reserve(program.buffers.size());
  for (const kernel::Buffer& buffer : program.buffers) {
    elements.push_back(element_count({evaluate(buffer.elements, sizes)}));
  }
  for (size_t index = 0; index < program.steps.size(); ++index) {
    const kernel::Step& step = program.steps[index];
    const auto is_empty = [&](int slot) { return elements[step.buffers[slot]] == 0; };
    const int64_t work = elements[step.buffers[step.problem.written_slot()]];
    if (work == 0 && std::ranges::all_of(kernel::written_slots(step.problem), is_empty)) continue;
    const Layer& layer = nearest(segment.layers[index], work);
    steps_.emplace_back(index, &layer);
    for (const int id : step.buffers) {
      const kernel::Buffer& buffer = program.buffers[id];
      if (buffer.role != kernel::Role::activation) continue;
      Block& block = blocks_[id];
      if (block.bytes == 0) block = {elements[id] * size_of(buffer.dtype), index, index};
      block.last = index;
    }
    blocks_.push_back({layer.routine->workspace(sizes), index, index});
  }
  plan_ = plan_memory(blocks_);
}

std::vector<backend::Call> Schedule::calls(void* arena) const {
  const kernel::Program& program = segment_.program;
  const auto address = [&](size_t block) {
    return static_cast<char*>(arena) + plan_.offsets[block];
  };
  std::vector<backend::Call> calls;
  calls.reserve(steps_.size());
  for (const auto& [step, layer] : steps_) {
    const std::vector<int>& ids = program.steps[step].buffers;
    backend::Call call{layer->routine.get(), layer->weights, std::vector<int>(ids.size(), -1),
                       address(program.buffers.size() + calls.size()),
                       segment_.names[step].c_str()};
    for (size_t slot = 0; slot < ids.size(); ++slot) {
      const kernel::Buffer& buffer = program.buffers[ids[slot]];
      if (buffer.role == kernel::Role::activation) {
        call.pointers[slot] = address(ids[slot]);
      } else if (buffer.role == kernel::Role::input) {
        call.ports[slot] = buffer.port;
      } else if (buffer.role == kernel::Role::output) {
        call.ports[slot] = static_cast<int>(segment_.input_count) + buffer.port;
      }
    }
    calls.push_back(std::move(call));
  }
  return calls;
}

}  // namespace burnish::runtime
