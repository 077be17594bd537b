#include "ir/scopes.h"

#include <algorithm>

#include "core/fail.h"

namespace burnish::ir {
namespace {

void add_each(const Dims& dims, Dims& found) {
  for (const Dim dim : dims) collect_variables(dim, found);
}

void remove_each(const Dims& symbols, Dims& from) {
  std::erase_if(from, [&](Dim symbol) { return std::ranges::count(symbols, symbol) > 0; });
}

bool alike(const Type& a, const Type& b) { return a.dtype == b.dtype && a.rank() == b.rank(); }

std::vector<Type> types_of(const Graph& graph, const std::vector<Port>& ports) {
  std::vector<Type> types;
  for (const Port& port : ports) types.push_back(graph[port.node].type);
  return types;
}

/// The results' element types and ranks. Their sizes are checked as they are made.
std::vector<Type> results_of(const Op& op) {
  if (const auto* custom = std::get_if<Custom>(&op)) return custom->results;
  if (bodies_of(op).empty()) return {};
  const Graph& body = *bodies_of(op).front();
  std::vector<Type> types = types_of(body, body.outputs);
  if (const auto* loop = std::get_if<Loop>(&op)) {
    types.erase(types.begin());
    for (size_t i = loop->carried; i < types.size(); ++i) types[i].shape.emplace_back(1);
  }
  return types;
}

bool fits(const If& op, const std::vector<Type>& operands) {
  const auto& [yes, no] = op.bodies;
  return types_of(*yes, yes->inputs) == operands && types_of(*no, no->inputs) == operands &&
         std::ranges::equal(types_of(*yes, yes->outputs), types_of(*no, no->outputs), alike);
}

bool fits(const Loop& op, const std::vector<Type>& operands) {
  const Graph& body = *op.bodies[0];
  const std::vector<Type> in = types_of(body, body.inputs);
  const std::vector<Type> out = types_of(body, body.outputs);
  if (op.carried < 0 || op.carried > std::ssize(operands) || op.carried >= std::ssize(out) ||
      in.size() != operands.size() + 1 || in[0] != Type{DType::int64} ||
      out[0] != Type{DType::boolean}) {
    return false;
  }
  Dims unset = op.open;
  for (int64_t i = 0; i < std::ssize(operands); ++i) {
    const bool fit = i < op.carried ? alike(in[i + 1], operands[i]) && alike(in[i + 1], out[i + 1])
                                    : in[i + 1] == operands[i];
    if (!fit) return false;
    if (i < op.carried) remove_each(in[i + 1].shape, unset);
  }
  return unset.empty();
}

}  // namespace

Dims symbols_set(const Node& node) {
  if (const auto* read = node.as<ReadSize>()) return {read->symbol};
  if (const auto* result = node.as<Result>()) return result->binds;
  return {};
}

Dims symbols_used(const Node& node) {
  Dims used;
  add_each(node.type.shape, used);
  map_dims(node.op, [&](Dim dim) {
    collect_variables(dim, used);
    return dim;
  });
  for (const Body& body : bodies_of(node.op)) {
    for (const Node& inner : body->nodes) add_each(symbols_used(inner), used);
    for (const Constraint& each : body->constraints) add_each(symbols_used(each), used);
    for (const Node& inner : body->nodes) remove_each(symbols_set(inner), used);
  }
  if (const auto* loop = node.as<Loop>()) remove_each(loop->open, used);
  remove_each(symbols_set(node), used);
  return used;
}

Dims symbols_used(const Constraint& constraint) {
  Dims used;
  add_each({constraint.left, constraint.right}, used);
  return used;
}

Dims data_symbols(const Graph& graph) {
  Dims symbols;
  for (const Node& node : graph.nodes) {
    add_each(symbols_set(node), symbols);
    if (const auto* loop = node.as<Loop>()) add_each(loop->open, symbols);
    for (const Body& body : bodies_of(node.op)) add_each(data_symbols(*body), symbols);
  }
  return symbols;
}

void check_control(const Graph& graph, const Node& node) {
  std::vector<Type> operands;
  bool fit = std::ranges::count(bodies_of(node.op), nullptr) == 0;
  for (const NodeId operand : node.inputs) {
    operands.push_back(graph[operand].type);
    fit = fit && graph[operand].is<If, Loop, Custom>() == node.is<Result>();
  }
  if (const auto* branch = node.as<If>()) fit = fit && fits(*branch, operands);
  if (const auto* loop = node.as<Loop>()) fit = fit && fits(*loop, operands);
  if (const auto* result = node.as<Result>(); result != nullptr && fit) {
    const std::vector<Type> results = results_of(graph.operand(node, 0).op);
    fit = result->index >= 0 && result->index < std::ssize(results) &&
          alike(results[result->index], node.type);
  }
  if (!fit) fail("{} does not fit its operands or its bodies", name_of(node.op));
}

Graph everywhere(Graph graph, const std::function<Graph(Graph)>& pass) {
  for (Node& node : graph.nodes) {
    for (Body& body : bodies_of(node.op)) body = std::make_shared<Graph>(everywhere(*body, pass));
  }
  return pass(std::move(graph));
}

}  // namespace burnish::ir
