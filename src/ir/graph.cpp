#include "ir/graph.h"

#include <algorithm>
#include <iterator>
#include <map>

#include "core/fail.h"
#include "core/tensor.h"
#include "ir/scopes.h"

namespace burnish::ir {

void merge_sources(Sources& into, const Sources& more) {
  // A long run of merges would otherwise make each node carry the whole run.
  constexpr size_t kMostSources = 256;
  Sources merged;
  std::ranges::set_union(into, more, std::back_inserter(merged));
  merged.resize(std::min(merged.size(), kMostSources));
  into = std::move(merged);
}

bool Constraint::holds(const Sizes& sizes) const {
  const int64_t a = evaluate(left, sizes);
  const int64_t b = evaluate(right, sizes);
  return a == b || (kind == Kind::at_most && a < b) || (kind == Kind::broadcasts_to && a == 1);
}

std::string Constraint::text() const {
  return fmt::format("{} {} {}{}", to_string(left),
                     kind == Kind::at_most ? "<=" : "==", to_string(right),
                     kind == Kind::broadcasts_to ? " (or 1)" : "");
}

NodeId Graph::add(Op op, std::vector<NodeId> operands, Sources sources) {
  std::vector<Type> types;
  for (const NodeId id : operands) {
    if (id >= nodes.size()) fail("{} reads a value that is not defined before it", name_of(op));
    types.push_back(nodes[id].type);
  }
  Type type = infer_type(op, types);
  if (type.shape.size() > kMostAxes) {
    fail("a tensor has {} axes, and the limit is {}; export the model again with fewer",
         type.shape.size(), kMostAxes);
  }
  nodes.push_back({std::move(op), std::move(operands), std::move(type), std::move(sources)});
  check_control(*this, nodes.back());
  return static_cast<NodeId>(nodes.size() - 1);
}

Uses::Uses(const Graph& graph) : consumers_(graph.nodes.size()), is_output_(graph.nodes.size()) {
  for (NodeId id = 0; id < graph.nodes.size(); ++id) {
    for (const NodeId operand : graph[id].inputs) {
      std::vector<NodeId>& readers = consumers_[operand];
      if (readers.empty() || readers.back() != id) readers.push_back(id);
    }
  }
  for (const Port& output : graph.outputs) is_output_[output.node] = true;
}

Graph remove_dead_nodes(Graph graph) {
  std::vector<bool> live(graph.nodes.size());
  for (const Port& port : graph.inputs) live[port.node] = true;
  for (const Port& port : graph.outputs) live[port.node] = true;
  std::map<std::string, NodeId> setters;
  for (NodeId id = 0; id < graph.nodes.size(); ++id) {
    for (const Dim symbol : symbols_set(graph[id])) setters[symbol.name()] = id;
  }
  for (size_t id = graph.nodes.size(); id-- > 0;) {
    if (!live[id]) continue;
    for (const NodeId operand : graph.nodes[id].inputs) live[operand] = true;
    for (const Dim symbol : setters.empty() ? Dims{} : symbols_used(graph.nodes[id])) {
      if (setters.contains(symbol.name())) live[setters[symbol.name()]] = true;
    }
  }
  std::erase_if(graph.constraints, [&](const Constraint& constraint) {
    return std::ranges::any_of(symbols_used(constraint), [&](Dim symbol) {
      return setters.contains(symbol.name()) && !live[setters[symbol.name()]];
    });
  });
  std::vector<NodeId> renumbered(graph.nodes.size());
  NodeId kept = 0;
  for (NodeId id = 0; id < graph.nodes.size(); ++id) {
    if (!live[id]) continue;
    renumbered[id] = kept++;
    if (renumbered[id] == id) continue;
    Node& moved = graph.nodes[renumbered[id]] = std::move(graph.nodes[id]);
    for (NodeId& operand : moved.inputs) operand = renumbered[operand];
  }
  graph.nodes.resize(kept);
  for (Port& port : graph.inputs) port.node = renumbered[port.node];
  for (Port& port : graph.outputs) port.node = renumbered[port.node];
  return graph;
}

Dims input_symbols(const Graph& graph) {
  Dims symbols;
  for (const Port& input : graph.inputs) {
    for (const Dim size : graph[input.node].type.shape) collect_variables(size, symbols);
  }
  return symbols;
}

}  // namespace burnish::ir
