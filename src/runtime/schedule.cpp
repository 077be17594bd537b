#include "runtime/schedule.h"

#include "core/tensor.h"

namespace burnish::runtime {

Schedule::Schedule(const Variant& variant, const Sizes& sizes)
    : variant_(variant), blocks_(variant.program.buffers.size()) {
  const kernel::Program& program = variant.program;
  std::vector<int64_t> elements;
  elements.reserve(program.buffers.size());
  for (const kernel::Buffer& buffer : program.buffers) {
    elements.push_back(element_count({evaluate(buffer.elements, sizes)}));
  }
  for (size_t index = 0; index < program.steps.size(); ++index) {
    const kernel::Step& step = program.steps[index];
    if (elements[step.buffers[step.problem.written_slot()]] == 0) continue;
    steps_.push_back(index);
    for (const int id : step.buffers) {
      const kernel::Buffer& buffer = program.buffers[id];
      if (buffer.role != kernel::Role::activation) continue;
      Block& block = blocks_[id];
      if (block.bytes == 0) block = {elements[id] * size_of(buffer.dtype), index, index};
      block.last = index;
    }
    blocks_.push_back({variant.layers[index].routine->workspace(sizes), index, index});
  }
  plan_ = plan_memory(blocks_);
}

std::vector<backend::Call> Schedule::calls(void* arena, size_t input_count) const {
  const kernel::Program& program = variant_.program;
  const auto address = [&](size_t block) {
    return static_cast<char*>(arena) + plan_.offsets[block];
  };
  std::vector<backend::Call> calls;
  calls.reserve(steps_.size());
  for (const size_t index : steps_) {
    const std::vector<int>& ids = program.steps[index].buffers;
    const Layer& layer = variant_.layers[index];
    backend::Call call{layer.routine.get(), layer.weights, std::vector<int>(ids.size(), -1),
                       address(program.buffers.size() + calls.size())};
    for (size_t slot = 0; slot < ids.size(); ++slot) {
      const kernel::Buffer& buffer = program.buffers[ids[slot]];
      if (buffer.role == kernel::Role::activation) {
        call.pointers[slot] = address(ids[slot]);
      } else if (buffer.role == kernel::Role::input) {
        call.ports[slot] = buffer.port;
      } else if (buffer.role == kernel::Role::output) {
        call.ports[slot] = static_cast<int>(input_count) + buffer.port;
      }
    }
    calls.push_back(std::move(call));
  }
  return calls;
}

}  // namespace burnish::runtime
