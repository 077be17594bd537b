#include "ir/rewrite.h"

#include <algorithm>

namespace burnish::ir {

Value Rewriter::operator[](NodeId id) {
  asked_.push_back(id);
  return values_[id];
}

Values Rewriter::operands(NodeId id) {
  Values values;
  for (const NodeId operand : old_[id].inputs) values.push_back((*this)[operand]);
  return values;
}

Sources Rewriter::replaced_sources(NodeId id) const {
  constexpr size_t kLargestPattern = 32;
  Sources sources;
  std::vector<NodeId> pattern{id};
  for (size_t i = 0; i < std::min(pattern.size(), kLargestPattern); ++i) {
    merge_sources(sources, old_[pattern[i]].sources);
    for (const NodeId operand : old_[pattern[i]].inputs) {
      // Layers that have nothing else in common may share a staged number.
      if (old_[operand].is<Stage>() && old_.operand(old_[operand], 0).is<Constant>()) continue;
      if (std::ranges::count(asked_, operand) + std::ranges::count(pattern, operand) == 0) {
        pattern.push_back(operand);
      }
    }
  }
  return sources;
}

Graph Rewriter::run(const Graph& graph, const Rule& rule, const std::function<Dim(Dim)>& resize) {
  Rewriter self(graph);
  Builder& builder = self.builder_;
  const auto resized = [&](const Op& op) { return resize ? map_dims(op, resize) : op; };
  for (Constraint constraint : graph.constraints) {
    if (resize)
      constraint = {constraint.kind, resize(constraint.left), resize(constraint.right),
                    constraint.origin};
    builder.add_constraint(std::move(constraint));
  }
  self.values_.resize(graph.nodes.size());
  for (const Port& input : graph.inputs) {
    self.values_[input.node] =
        builder.input(input.name, std::get<Input>(resized(graph[input.node].op)).type);
  }
  for (NodeId id = 0; id < graph.nodes.size(); ++id) {
    if (graph[id].is<Input>()) continue;
    builder.set_sources(graph[id].sources);
    self.asked_.clear();
    const NodeId first_new = builder.size();
    const std::optional<Value> replacement = rule ? rule(self, id) : std::nullopt;
    if (replacement && replacement->id >= first_new && !self.asked_.empty()) {
      builder.add_sources(*replacement, self.replaced_sources(id));
    }
    self.values_[id] =
        replacement ? *replacement : builder.emit(resized(graph[id].op), self.operands(id));
    if (!replacement || replacement->shape() == graph[id].type.shape)
      builder.add_tensors(self.values_[id], graph[id].tensors);
  }
  for (const Port& output : graph.outputs) builder.output(output.name, self.values_[output.node]);
  Graph result = builder.finish();
  for (size_t i = 0; i < graph.outputs.size(); ++i)
    result.outputs[i].overwrites = graph.outputs[i].overwrites;
  return result;
}

}  // namespace burnish::ir
