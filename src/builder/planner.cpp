// Each node gets the earliest stage at which its operands and symbols are known. A stage computes
// the sizes that need no data, runs its segment, and then its control nodes, whose results belong
// to the next stage. So sizes that do not depend on each other share one wait.
#include "builder/planner.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "builder/tuning_sizes.h"
#include "ir/scopes.h"
#include "kernel/in_place.h"
#include "kernel/interleave.h"
#include "passes/passes.h"

namespace burnish::builder {
namespace {

using ir::Node;
using ir::NodeId;
using runtime::Register;
using runtime::Registers;

/// The nodes that `roots` need, in order, going on only through those that `inside` accepts.
template <class Inside>
std::vector<NodeId> cone(const ir::Graph& graph, std::vector<NodeId> roots, const Inside& inside) {
  std::set<NodeId> found(roots.begin(), roots.end());
  while (!roots.empty()) {
    const NodeId id = roots.back();
    roots.pop_back();
    if (!inside(id)) continue;
    for (const NodeId operand : graph[id].inputs) {
      if (found.insert(operand).second) roots.push_back(operand);
    }
  }
  return {found.begin(), found.end()};
}

NodeId position_in(const std::vector<NodeId>& sorted, NodeId id) {
  return static_cast<NodeId>(std::ranges::lower_bound(sorted, id) - sorted.begin());
}

Node renumbered(Node node, const std::vector<NodeId>& sorted) {
  for (NodeId& operand : node.inputs) operand = position_in(sorted, operand);
  return node;
}

Dims symbols_in(const std::vector<Node>& nodes) {
  Dims symbols;
  for (const Node& node : nodes) {
    for (const Dim symbol : ir::symbols_used(node)) collect_variables(symbol, symbols);
  }
  return symbols;
}

bool is_computed(const Node& node) { return !node.is<ir::Input>() && !ir::is_control(node.op); }

bool always_holds(const Node& condition) {
  const auto* constant = condition.as<ir::Constant>();
  return constant != nullptr && load_element(constant->weight->load().data<bool>());
}

class Planner {
 public:
  Planner(const ir::Graph& graph, const backend::Backend& backend, bool keeps_weights_apart,
          runtime::Variant& variant)
      : graph_(graph),
        backend_(backend),
        keeps_weights_apart_(keeps_weights_apart),
        variant_(variant),
        constraints_(size_requirements(graph)),
        stage_of_(graph.nodes.size()),
        repeated_(graph.nodes.size()) {}

  runtime::Sequence run(bool outermost) {
    assign_stages();
    for (const ir::Constraint& constraint : constraints_) {
      const Dims symbols = ir::symbols_used(constraint);
      const auto set_here = [&](Dim symbol) { return symbol_stages_.contains(symbol.name()); };
      if (outermost && std::ranges::none_of(symbols, set_here)) continue;
      stage(stage_of(symbols)).check.constraints.push_back(constraint);
    }
    for (const ir::Port& port : graph_.inputs) sequence_.inputs.push_back(register_of(port.node));
    for (const ir::Port& port : graph_.outputs) sequence_.outputs.push_back(register_of(port.node));
    // The later stages show what the earlier ones must store.
    for (size_t index = stages_.size(); index-- > 0;) collect_members(index);

    if (outermost) {
      variant_.plan.computes = std::exchange(stage(0).computes, {});
      variant_.plan.check = std::exchange(stage(0).check, {});
    }
    for (size_t index = 0; index < stages_.size(); ++index) add_stage(index);
    add_releases();
    return std::move(sequence_);
  }

 private:
  struct Stage {
    std::vector<runtime::Compute> computes;
    runtime::Check check;
    std::vector<NodeId> stored;
    /// The segment's nodes, and the values that it takes from registers.
    std::vector<NodeId> members;
    std::vector<NodeId> controls;
  };

  Stage& stage(size_t index) {
    if (index >= stages_.size()) stages_.resize(index + 1);
    return stages_[index];
  }

  size_t stage_of(const Dims& symbols) const {
    size_t latest = 0;
    for (const Dim symbol : symbols) {
      const auto found = symbol_stages_.find(symbol.name());
      if (found != symbol_stages_.end()) latest = std::max(latest, found->second);
    }
    return latest;
  }

  void assign_stages() {
    std::vector<bool> reads_data(graph_.nodes.size());
    for (NodeId id = 0; id < graph_.nodes.size(); ++id) {
      const Node& node = graph_[id];
      size_t at = symbol_stages_.empty() ? 0 : stage_of(ir::symbols_used(node));
      reads_data[id] = !is_computed(node);
      for (const NodeId operand : node.inputs) {
        at = std::max(at, stage_of_[operand]);
        if (reads_data[operand]) reads_data[id] = true;
      }
      // Storing these would cost more than making them again in each segment that reads them.
      repeated_[id] =
          !reads_data[id] ||
          node.is<ir::Reshape, ir::Transpose, ir::Broadcast, ir::Slice, ir::Pad, ir::Window>();
      stage(at);
      std::optional<runtime::Compute> compute;
      if (node.is<ir::ReadSize>()) compute = host_computation(graph_, node);
      if (compute) {
        stage(at).computes.push_back(*std::move(compute));
      } else if (node.is<ir::ReadSize, ir::If, ir::Loop, ir::Custom>()) {
        for (const NodeId operand : node.inputs) register_of(operand);
        stage(at++).controls.push_back(id);
      } else if (node.is<ir::Result>()) {
        at = stage_of_[node.inputs[0]];
        yields_[node.inputs[0]].push_back({*node.as<ir::Result>(), register_of(id)});
      } else if (node.is<ir::Nonce>()) {
        note_host_step(node);
        sequence_.actions.emplace_back(runtime::Draw{register_of(id)});
      }
      stage_of_[id] = at;
      for (const Dim symbol : ir::symbols_set(node)) symbol_stages_[symbol.name()] = at;
    }
  }

  Register new_register() { return variant_.plan.register_count++; }

  /// Has the value stored, if it is not already.
  Register register_of(NodeId id) {
    const auto [entry, fresh] = registers_.try_emplace(id);
    if (fresh) {
      entry->second = new_register();
      if (is_computed(graph_[id])) stage(stage_of_[id]).stored.push_back(id);
    }
    return entry->second;
  }

  bool is_made_in(size_t index, NodeId id) const {
    return is_computed(graph_[id]) && (repeated_[id] || stage_of_[id] == index);
  }

  void collect_members(size_t index) {
    stages_[index].members =
        cone(graph_, stages_[index].stored, [&](NodeId id) { return is_made_in(index, id); });
    for (const NodeId id : stages_[index].members) {
      if (!is_made_in(index, id)) register_of(id);
    }
  }

  std::string origin(const Node& node) const { return graph_.source_names.first_of(node.sources); }

  void note_host_step(const Node& node) {
    if (!variant_.plan.host_step) variant_.plan.host_step = origin(node);
  }

  /// Appends an action that is the last so far to touch these registers.
  void add(runtime::Action action, const Registers& touched) {
    for (const Register each : touched) last_use_[each] = sequence_.actions.size();
    sequence_.actions.push_back(std::move(action));
  }

  void add_stage(size_t index) {
    Stage& current = stages_[index];
    for (runtime::Compute& compute : current.computes) add(std::move(compute), {});
    if (!current.check.constraints.empty()) add(current.check, {});
    if (!current.stored.empty()) add_segment(index);
    runtime::Read read;
    for (const NodeId id : current.controls) {
      const Node& node = graph_[id];
      if (const auto* size = node.as<ir::ReadSize>()) {
        note_host_step(node);
        read.scalars.push_back(register_of(node.inputs[0]));
        read.sizes.push_back({size->symbol, origin(node)});
      } else {
        add_invocation(id);
      }
    }
    if (!read.sizes.empty()) add(read, read.scalars);
  }

  /// Whether no action after this stage's segment can read the input's memory.
  bool is_last_use(size_t index, NodeId input) const {
    const auto takes = [&](NodeId id) { return std::ranges::count(graph_[id].inputs, input) > 0; };
    for (size_t i = 0; i < stages_.size(); ++i) {
      // The result of a branch or a loop may be its operand itself.
      if (std::ranges::any_of(stages_[i].controls, takes)) return false;
      if (i > index && std::ranges::binary_search(stages_[i].members, input)) return false;
    }
    return std::ranges::count(graph_.outputs, input, &ir::Port::node) == 0;
  }

  /// The position among a segment's inputs of the one that this stored value may overwrite, or -1.
  int overwritable(size_t index, NodeId id, const Registers& inputs) {
    for (const ir::Port& output : graph_.outputs) {
      if (output.node != id || output.overwrites < 0) continue;
      const NodeId input = graph_.inputs[output.overwrites].node;
      const auto found = std::ranges::find(inputs, register_of(input));
      if (found != inputs.end() && is_last_use(index, input))
        return static_cast<int>(found - inputs.begin());
    }
    return -1;
  }

  void add_segment(size_t index) {
    const std::vector<NodeId>& members = stages_[index].members;
    runtime::Launch launch{variant_.segments.size()};
    runtime::Segment segment;
    ir::Graph part{.source_names = graph_.source_names};
    part.nodes.reserve(members.size());
    for (const NodeId id : members) {
      if (is_made_in(index, id)) {
        part.nodes.push_back(renumbered(graph_[id], members));
      } else {
        part.inputs.push_back({"", part.add(ir::Input{graph_[id].type}, {})});
        launch.inputs.push_back(register_of(id));
      }
    }
    for (const NodeId id : stages_[index].stored) {
      part.outputs.push_back(
          {"", position_in(members, id), overwritable(index, id, launch.inputs)});
      launch.outputs.push_back(register_of(id));
      segment.outputs.push_back(graph_[id].type);
    }
    segment.input_count = launch.inputs.size();
    segment.symbols = symbols_in(part.nodes);
    std::ranges::copy_if(constraints_, std::back_inserter(segment.assumptions), [&](auto& each) {
      return std::ranges::all_of(ir::symbols_used(each), [&](Dim symbol) {
        return std::ranges::count(segment.symbols, symbol) > 0;
      });
    });
    const std::vector<ir::Port> outputs = part.outputs;
    if (std::ranges::any_of(outputs, [](const ir::Port& port) { return port.overwrites >= 0; }))
      part.constraints = graph_.constraints;  // They can show that updates do not meet.
    segment.program = lower_segment(std::move(part), backend_.target(), keeps_weights_apart_);
    for (int i = 0; i < std::ssize(outputs); ++i)
      launch.in_place.push_back(kernel::is_in_place(segment.program, i) ? outputs[i].overwrites
                                                                        : -1);
    variant_.segments.push_back(std::move(segment));
    add(launch, launch.inputs);
  }

  std::shared_ptr<const runtime::Sequence> plan_body(const ir::Graph& body) {
    return std::make_shared<runtime::Sequence>(
        Planner(body, backend_, keeps_weights_apart_, variant_).run(false));
  }

  void add_invocation(NodeId id) {
    const Node& node = graph_[id];
    runtime::Invocation invocation{{}, yields_[id], origin(node)};
    for (const NodeId operand : node.inputs) invocation.operands.push_back(register_of(operand));
    Registers touched = invocation.operands;
    for (const runtime::Yield& yield : invocation.yields) touched.push_back(yield.output);
    if (const auto* branch = node.as<ir::If>()) {
      const auto yes = plan_body(*branch->bodies[0]);
      add(runtime::Branch{invocation, branch->condition, {yes, plan_body(*branch->bodies[1])}},
          touched);
    } else if (node.is<ir::Loop>()) {
      add(plan_loop(node, invocation), touched);
    } else {
      add(plan_plugin(node, invocation), touched);
    }
  }

  runtime::Repeat plan_loop(const Node& node, const runtime::Invocation& invocation) {
    const ir::Loop& loop = *node.as<ir::Loop>();
    runtime::Repeat repeat{invocation, loop.trips, static_cast<size_t>(loop.carried), loop.open};
    ir::Graph body = *loop.bodies[0];
    const ir::Port condition = body.outputs.front();
    body.outputs.erase(body.outputs.begin());
    for (size_t i = 0; i < body.outputs.size(); ++i) {
      repeat.results.push_back(new_register());
      if (i < repeat.carried) {
        repeat.carried_types.push_back(body[body.inputs[i + 1].node].type);
      } else {
        repeat.stacked_types.push_back(body[body.outputs[i].node].type.dtype);
      }
    }
    repeat.conditional = !always_holds(body[condition.node]);
    if (repeat.conditional) {
      note_host_step(node);
      body.outputs.push_back(condition);
    }
    repeat.body = plan_body(body);
    return repeat;
  }

  runtime::CallPlugin plan_plugin(const Node& node, const runtime::Invocation& invocation) {
    const ir::Custom& custom = *node.as<ir::Custom>();
    runtime::CallPlugin call{invocation, plugin::instantiate(custom, backend_.device())};
    if (call.implementation.on_host) note_host_step(node);
    for (const NodeId operand : node.inputs) {
      call.operand_types.push_back(graph_[operand].type.dtype);
    }
    call.result_types = custom.results;
    while (call.results.size() < custom.results.size()) call.results.push_back(new_register());
    return call;
  }

  void add_releases() {
    std::vector<runtime::Action> actions = std::exchange(sequence_.actions, {});
    const std::set<Register> outputs(sequence_.outputs.begin(), sequence_.outputs.end());
    // Entry i is released before action i.
    std::vector<Registers> released(actions.size() + 1);
    for (const auto& [id, each] : registers_) {
      if (outputs.contains(each)) continue;
      released[last_use_.contains(each) ? last_use_[each] + 1 : 0].push_back(each);
    }
    for (size_t i = 0; i < released.size(); ++i) {
      if (!released[i].empty()) sequence_.actions.emplace_back(runtime::Release{released[i]});
      if (i < actions.size()) sequence_.actions.push_back(std::move(actions[i]));
    }
  }

  const ir::Graph& graph_;
  const backend::Backend& backend_;
  bool keeps_weights_apart_;
  runtime::Variant& variant_;
  std::vector<ir::Constraint> constraints_;
  /// By node: the first stage whose segment can read it.
  std::vector<size_t> stage_of_;
  std::vector<bool> repeated_;
  std::map<std::string, size_t> symbol_stages_;
  std::vector<Stage> stages_;
  std::map<NodeId, Register> registers_;
  std::map<NodeId, std::vector<runtime::Yield>> yields_;
  std::map<Register, size_t> last_use_;
  runtime::Sequence sequence_;
};

}  // namespace

kernel::Program lower_segment(ir::Graph graph, const kernel::Target& target, bool spare_large) {
  // Folding saves traffic but no launch, and delays the product's start by half a microsecond.
  constexpr int64_t kLeastFoldedNorm = int64_t{1} << 21U;
  if (target.vector_operands) {
    graph = passes::fold_upsampling(std::move(graph), spare_large);
    graph = passes::merge_sums(std::move(graph), spare_large);
  }
  if (target.overlaps_products)
    graph = passes::fold_norms(std::move(graph), spare_large, kLeastFoldedNorm);
  graph = passes::merge_siblings(std::move(graph), spare_large);
  kernel::Program program = kernel::lower(graph, target);
  if (target.overlaps_products) kernel::interleave_branches(program);
  return program;
}

std::optional<runtime::Compute> host_computation(const ir::Graph& graph, const Node& read) {
  constexpr int64_t kMostElements = 4096;
  bool suitable = true;
  const std::vector<NodeId> members = cone(graph, read.inputs, [&](NodeId id) {
    suitable = suitable && is_computed(graph[id]) &&
               product(graph[id].type.shape).range().high <= kMostElements;
    return suitable;
  });
  if (!suitable) return std::nullopt;
  runtime::Compute compute;
  for (const NodeId id : members) compute.nodes.push_back(renumbered(graph[id], members));
  compute.symbols = symbols_in(compute.nodes);
  compute.size = {read.as<ir::ReadSize>()->symbol, graph.source_names.first_of(read.sources)};
  return compute;
}

runtime::Variant plan_variant(const ir::Graph& graph, const backend::Backend& backend,
                              bool keeps_weights_apart) {
  runtime::Variant variant;
  runtime::Sequence sequence = Planner(graph, backend, keeps_weights_apart, variant).run(true);
  variant.plan.sequence = std::move(sequence);
  return variant;
}

}  // namespace burnish::builder
