#include "analysis/stored_tensors.h"

#include <algorithm>

#include "api/access.h"
#include "builder/samples.h"
#include "core/strides.h"
#include "core/tensor.h"
#include "kernel/merge_steps.h"
#include "runtime/session.h"

namespace burnish::analysis {
namespace {

Tensor moved(const Tensor& tensor, const ir::Op& move, const Sizes& sizes) {
  if (const auto* reshape = std::get_if<ir::Reshape>(&move))
    return tensor.reshaped(evaluate(reshape->shape, sizes));
  if (const auto* transpose = std::get_if<ir::Transpose>(&move))
    return dense_copy(permuted(tensor.view(), transpose->perm));
  const auto& slice = std::get<ir::Slice>(move);
  Shape strides = dense_strides(tensor.shape());
  int64_t offset = 0;
  for (size_t axis = 0; axis < strides.size(); ++axis) {
    offset += evaluate(slice.start[axis], sizes) * strides[axis];
    strides[axis] *= slice.step[axis];
  }
  return dense_copy(strided_view(tensor, evaluate(slice.shape, sizes), strides, offset));
}

class SteppedSegment final : public backend::Executable {
 public:
  SteppedSegment(const CompiledModel& model, const runtime::SegmentCalls& calls,
                 std::vector<StoredTensor>& found)
      : model_(model), program_(calls.segment.program), sizes_(calls.sizes), found_(found) {
    std::map<int, std::vector<std::pair<size_t, int>>> writers;
    for (size_t i = 0; i < calls.calls.size(); ++i) {
      const kernel::Step& step = program_.steps[calls.steps[i].first];
      steps_.push_back({&step,
                        calls.calls[i],
                        model.module.backend->link({&calls.calls[i], 1}, sizes_,
                                                   {.replays = false, .side_by_side = false}),
                        {}});
      for (const int slot : kernel::written_slots(step.problem))
        writers[step.buffers[slot]].emplace_back(i, slot);
    }
    for (const kernel::Tap& tap : program_.taps) {
      const auto& all = writers[tap.buffer];
      if (all.empty()) continue;
      // The parts of a concat share a buffer, which is read once all are written.
      const auto* maker = steps_[all.back().first].step;
      for (const auto& writer : all) {
        if (std::ranges::find_first_of(tap.sources, steps_[writer.first].step->sources) !=
            tap.sources.end())
          maker = steps_[writer.first].step;
      }
      steps_[all.back().first].readings.push_back({&tap, all.back().second, maker});
    }
  }

  void run(std::span<void* const> ports, backend::Stream stream) override {
    const auto first = std::ssize(found_);
    for (const Stepped& each : steps_) {
      each.executable->run(ports, stream);
      std::map<int, Tensor> buffers;
      for (const auto& [tap, slot, maker] : each.readings) {
        const int port = each.call.ports[slot];
        if (!buffers.contains(slot))
          buffers[slot] = download(program_.buffers[tap->buffer],
                                   port >= 0 ? ports[port] : each.call.pointers[slot], stream);
        const Tensor value = read(*tap, buffers[slot]);
        for (const std::uint32_t tensor : tap->tensors)
          found_.push_back({model_.portable.graph.source_names.tensors()[tensor], value, maker});
      }
    }
    std::stable_sort(found_.begin() + first, found_.end(),
                     [](const auto& a, const auto& b) { return std::less()(a.layer, b.layer); });
  }

 private:
  struct Reading {
    const kernel::Tap* tap;
    int slot;
    const kernel::Step* maker;
  };
  struct Stepped {
    const kernel::Step* step;
    backend::Call call;
    std::unique_ptr<backend::Executable> executable;
    std::vector<Reading> readings;
  };

  Tensor download(const kernel::Buffer& buffer, void* address, backend::Stream stream) const {
    backend::Backend& backend = *model_.module.backend;
    const Tensor copy(buffer.dtype, {evaluate(buffer.elements, sizes_)});
    if (copy.size() > 0)
      backend.copy({address, buffer.dtype, copy.shape(), {}, backend.device()}, copy.view(),
                   stream);
    backend.synchronize(stream);
    return copy;
  }

  Tensor read(const kernel::Tap& tap, const Tensor& buffer) const {
    Tensor value =
        dense_copy(strided_view(buffer, evaluate(tap.shape, sizes_), evaluate(tap.strides, sizes_),
                                evaluate(tap.offset, sizes_)));
    for (const ir::Op& move : tap.moves) value = moved(value, move, sizes_);
    return value;
  }

  const CompiledModel& model_;
  const kernel::Program& program_;
  Sizes sizes_;
  std::vector<StoredTensor>& found_;
  std::vector<Stepped> steps_;
};

struct Watcher final : runtime::Probe {
  explicit Watcher(const CompiledModel& watched) : model(watched) {}

  std::unique_ptr<backend::Executable> link(const runtime::SegmentCalls& calls) override {
    if (calls.segment.program.taps.empty())
      return model.module.backend->link(calls.calls, calls.sizes, calls.options);
    return std::make_unique<SteppedSegment>(model, calls, found);
  }

  const CompiledModel& model;
  std::vector<StoredTensor> found;
};

/// With copies of the inputs that a run overwrites.
Tensors protected_inputs(const runtime::Module& module, Tensors inputs) {
  for (const runtime::Port& output : module.outputs) {
    const auto state =
        output.overwrites < 0 ? inputs.end() : inputs.find(module.inputs[output.overwrites].name);
    if (state != inputs.end()) state->second = dense_copy(state->second.view());
  }
  return inputs;
}

}  // namespace

WatchedRun watch_run(const std::shared_ptr<const CompiledModel>& model, const Tensors& inputs) {
  const Tensors copies = protected_inputs(model->module, inputs);
  Watcher watcher(*model);
  runtime::Session session(builder::module_of(model), {&watcher});
  for (const auto& [name, tensor] : copies) session.bind_input(name, tensor.view());
  session.enqueue(nullptr);
  session.synchronize();
  return {session.variant(), std::move(watcher.found)};
}

Tensors run_on_copies(const Engine& engine, const Tensors& inputs) {
  const Tensors copies = protected_inputs(ApiAccess::model(engine)->module, inputs);
  Tensors outputs = engine.run(builder::views_of(copies));
  for (const TensorInfo& output : engine.outputs()) {
    if (!output.overwrites.empty()) outputs[output.name] = copies.at(output.overwrites);
  }
  return outputs;
}

}  // namespace burnish::analysis
