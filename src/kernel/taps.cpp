#include "kernel/taps.h"

#include <algorithm>

namespace burnish::kernel {
namespace {

using ir::Node;
using ir::NodeId;

/// The way from a stored node to another that has the same elements, or some of them.
struct Route {
  NodeId stored = 0;
  std::vector<ir::Op> moves;
};

bool keeps_elements(const ir::Graph& graph, const Node& node) {
  return node.is<ir::Stage>() || (node.is(ir::Fn::cast) && is_float(node.type.dtype) &&
                                  is_float(graph.operand(node, 0).type.dtype));
}

/// What makes the node's operand from its result.
std::optional<ir::Op> inverse(const ir::Graph& graph, const Node& node) {
  if (node.inputs.empty()) return std::nullopt;
  const Dims& shape = graph.operand(node, 0).type.shape;
  if (node.is<ir::Reshape>() || keeps_elements(graph, node)) return ir::Reshape{shape};
  if (const auto* transpose = node.as<ir::Transpose>()) {
    Shape back(shape.size());
    for (int64_t axis = 0; axis < std::ssize(back); ++axis) back[transpose->perm[axis]] = axis;
    return ir::Transpose{back};
  }
  const auto* pad = node.as<ir::Pad>();
  const auto adds = [](Dim amount) { return amount.range().low >= 0; };
  if (pad == nullptr || !std::ranges::all_of(pad->before, adds) ||
      !std::ranges::all_of(pad->after, adds))
    return std::nullopt;
  return ir::Slice{pad->before, Shape(shape.size(), 1), shape};
}

std::optional<Route> extended(Route route, ir::Op move) {
  constexpr size_t kLongestRoute = 12;
  if (route.moves.size() == kLongestRoute) return std::nullopt;
  route.moves.push_back(std::move(move));
  return route;
}

}  // namespace

std::vector<Tap> find_taps(const ir::Graph& graph, const std::vector<std::optional<View>>& views,
                           const std::vector<Buffer>& buffers) {
  const auto count = static_cast<NodeId>(graph.nodes.size());
  std::vector<std::optional<Route>> routes(count);
  for (NodeId id = count; id-- > 0;) {
    if (views[id]) {
      const Role role = buffers[views[id]->buffer].role;
      routes[id] = role == Role::activation || role == Role::output ? std::optional(Route{id})
                                                                    : std::nullopt;
    }
    if (!routes[id]) continue;
    if (std::optional<ir::Op> move = inverse(graph, graph[id]))
      routes[graph[id].inputs[0]] = extended(*routes[id], *std::move(move));
  }
  std::vector<Tap> taps;
  for (NodeId id = 0; id < count; ++id) {
    const Node& node = graph[id];
    if (!routes[id] && !node.inputs.empty() && routes[node.inputs[0]]) {
      if (keeps_elements(graph, node)) routes[id] = routes[node.inputs[0]];
      if (node.is<ir::Reshape, ir::Transpose, ir::Slice>())
        routes[id] = extended(*routes[node.inputs[0]], node.op);
    }
    if (!routes[id] || node.tensors.empty()) continue;
    const Node& stored = graph[routes[id]->stored];
    const View& view = *views[routes[id]->stored];
    taps.push_back({node.tensors, stored.sources, view.buffer, view.offset, view.strides,
                    stored.type.shape, routes[id]->moves});
  }
  return taps;
}

}  // namespace burnish::kernel
