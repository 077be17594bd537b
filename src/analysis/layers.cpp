#include "analysis/layers.h"

#include <algorithm>
#include <map>
#include <set>

#include "core/fail.h"
#include "kernel/merge_steps.h"

namespace burnish::analysis {
namespace {

using runtime::Register;
using Makers = std::set<size_t>;

class Walker {
 public:
  Walker(const CompiledModel& model, const runtime::Variant& variant)
      : names_(model.portable.graph.source_names), variant_(variant) {
    const runtime::Sequence& sequence = variant.plan.sequence;
    for (size_t i = 0; i < sequence.outputs.size(); ++i)
      ports_[sequence.outputs[i]] = model.module.outputs[i].name;
    for (size_t i = 0; i < sequence.inputs.size(); ++i)
      ports_[sequence.inputs[i]] = model.module.inputs[i].name;
    walk(sequence);
  }

  std::vector<PlannedLayer> layers;

 private:
  void walk(const runtime::Sequence& sequence) {
    for (const runtime::Action& action : sequence.actions) {
      if (const auto* launch = std::get_if<runtime::Launch>(&action)) add(*launch);
      if (const auto* call = std::get_if<runtime::CallPlugin>(&action)) add(*call);
      if (const auto* repeat = std::get_if<runtime::Repeat>(&action)) enter(*repeat, *repeat->body);
      if (const auto* branch = std::get_if<runtime::Branch>(&action)) {
        for (const auto& body : branch->bodies) enter(*branch, *body);
      }
    }
  }

  void enter(const runtime::Invocation& invocation, const runtime::Sequence& body) {
    // A loop's body first takes the number of the trip.
    const size_t skipped = body.inputs.size() - invocation.operands.size();
    for (size_t i = 0; i < invocation.operands.size(); ++i)
      makers_[body.inputs[skipped + i]] = makers_[invocation.operands[i]];
    walk(body);
    for (const auto& [result, output] : invocation.yields)
      makers_[output].merge(Makers(makers_[body.outputs[result.index]]));
  }

  void add(const runtime::CallPlugin& call) {
    Makers producers;
    for (const Register operand : call.operands) producers.merge(Makers(makers_[operand]));
    for (const runtime::Yield& yield : call.yields) makers_[yield.output] = {layers.size()};
    const DType dtype = call.result_types.empty() ? DType::float32 : call.result_types[0].dtype;
    layers.push_back({{.kind = "plugin",
                       .tactic = call.implementation.on_host ? "plugin on the host" : "plugin",
                       .dtype = dtype,
                       .sources = {call.origin},
                       .name = call.origin,
                       .producers = {producers.begin(), producers.end()}},
                      &call});
  }

  void add(const runtime::Launch& launch) {
    const runtime::Segment& segment = variant_.segments[launch.segment];
    const kernel::Program& program = segment.program;
    std::map<int, std::string> tensors;
    for (const kernel::Tap& tap : program.taps)
      tensors[tap.buffer] = names_.tensors()[tap.tensors.back()];
    std::vector<Makers> writers(program.buffers.size());
    for (size_t i = 0; i < program.steps.size(); ++i) {
      const kernel::Step& step = program.steps[i];
      LayerInfo info = describe(segment, i);
      const std::vector<int> written = kernel::written_slots(step.problem);
      Makers producers;
      for (int slot = 0; slot < std::ssize(step.buffers); ++slot) {
        const int id = step.buffers[slot];
        const kernel::Buffer& buffer = program.buffers[id];
        if (buffer.role == kernel::Role::weight) continue;
        std::string name =
            tensors.contains(id) ? tensors[id] : fmt::format("buffer {}.{}", launch.segment, id);
        Makers* makers = &writers[id];
        if (buffer.role != kernel::Role::activation) {
          const Register held =
              (buffer.role == kernel::Role::input ? launch.inputs : launch.outputs)[buffer.port];
          if (ports_.contains(held)) name = ports_[held];
          makers = &makers_[held];
        }
        const bool writes = std::ranges::count(written, slot) > 0;
        if (writes) {
          makers->insert(layers.size());
        } else {
          producers.merge(Makers(*makers));
        }
        std::vector<TensorInfo>& side = writes ? info.outputs : info.inputs;
        if (std::ranges::count(side, name, &TensorInfo::name) == 0)
          side.push_back(describe_tensor(name, buffer.dtype, buffer.shape));
      }
      producers.erase(layers.size());
      info.producers = {producers.begin(), producers.end()};
      layers.push_back({std::move(info), &step});
    }
  }

  LayerInfo describe(const runtime::Segment& segment, size_t position) const {
    const kernel::Step& step = segment.program.steps[position];
    const runtime::Layer& layer = segment.layers[position].front();
    LayerInfo info{.kind = step.problem.kind(),
                   .tactic = layer.tactic,
                   .dtype = step.problem.dtype(),
                   .tuned_microseconds = layer.microseconds,
                   .name = segment.names[position],
                   .is_reformat = step.problem.is_reformat()};
    for (const std::uint32_t source : step.sources) info.sources.push_back(names_[source]);
    return info;
  }

  const ir::SourceNames& names_;
  const runtime::Variant& variant_;
  std::map<Register, std::string> ports_;
  std::map<Register, Makers> makers_;
};

}  // namespace

std::vector<PlannedLayer> list_layers(const CompiledModel& model, size_t variant) {
  const std::vector<runtime::Variant>& variants = model.module.variants;
  if (variant >= variants.size())
    fail("the engine has no profile {}; it has {}, numbered from 0", variant, variants.size());
  return Walker(model, variants[variant]).layers;
}

TensorInfo describe_tensor(const std::string& name, DType dtype, const Dims& shape) {
  TensorInfo info{name, dtype};
  for (const Dim size : shape) {
    info.shape.push_back(size.is_constant() ? size.value() : -1);
    info.axes.push_back(to_string(size));
  }
  return info;
}

}  // namespace burnish::analysis
