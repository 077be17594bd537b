#include "kernel/layout.h"

#include <algorithm>

#include "ir/functions.h"
#include "kernel/index_map.h"

namespace burnish::kernel {
namespace {

using ir::Node;
using ir::NodeId;

constexpr int64_t kRowMajor = -1;

int64_t through_reshape(int64_t fastest, const Dims& from, const Dims& to) {
  for (const AxisGroup& group : match_axes(from, to)) {
    if (std::cmp_less(fastest, group.from_begin) || std::cmp_greater_equal(fastest, group.from_end))
      continue;
    const bool ends_group = product({from.begin() + fastest + 1,
                                     from.begin() + static_cast<int64_t>(group.from_end)}) == 1;
    return ends_group ? static_cast<int64_t>(group.to_end) - 1 : kRowMajor;
  }
  return kRowMajor;
}

int64_t inherited_axis(const ir::Graph& graph, const Node& node,
                       const std::vector<int64_t>& fastest) {
  if (node.is<ir::Conv>()) return 1;
  if (node.inputs.empty() || node.is_direct() || node.is_anchor()) return kRowMajor;
  const Dims& source = graph.operand(node, 0).type.shape;
  const int64_t first = fastest[node.inputs[0]];
  if (const auto* stage = node.as<ir::Stage>()) {
    return stage->output >= 0 || stage->fastest >= 0 ? stage->fastest : kRowMajor;
  }
  if (node.is<ir::Reshape>()) {
    return first == kRowMajor ? first : through_reshape(first, source, node.type.shape);
  }
  if (const auto* gather = node.as<ir::Gather>()) {
    if (first < gather->axis) return first;
    const bool picked = first < gather->axis + std::ssize(node.inputs) - 1;
    return picked ? kRowMajor : first + node.type.rank() - std::ssize(source);
  }
  if (const auto* transpose = node.as<ir::Transpose>()) {
    return std::ranges::find(transpose->perm, first == kRowMajor ? node.type.rank() - 1 : first) -
           transpose->perm.begin();
  }
  // A table that every image of a batch shares is small, and has no say beside the batch itself.
  const auto is_whole = [&](NodeId id) { return graph[id].type.shape == node.type.shape; };
  const bool only_whole = node.is<ir::Map>() && std::ranges::any_of(node.inputs, is_whole);
  for (const NodeId operand : node.inputs) {
    if (only_whole && !is_whole(operand)) continue;
    const int64_t axis = fastest[operand];
    if (axis != kRowMajor && graph[operand].type.shape[axis] != 1) return axis;
  }
  return kRowMajor;
}

/// If the value's one reader merges `axis` with those before it, as a group norm's channels are,
/// they all stay together.
int64_t first_merged_axis(const ir::Graph& graph, const ir::Uses& uses, NodeId id, int64_t axis) {
  if (!graph[id].is<ir::Map>() || !uses.single(id)) return axis;
  const Node& reader = graph[uses.consumers(id).front()];
  if (!reader.is<ir::Reshape>()) return axis;
  for (const AxisGroup& group : match_axes(graph[id].type.shape, reader.type.shape)) {
    if (std::cmp_equal(group.from_end, axis + 1)) return static_cast<int64_t>(group.from_begin);
  }
  return axis;
}

}  // namespace

std::vector<Shape> choose_axis_orders(const ir::Graph& graph, const ir::Uses& uses) {
  std::vector<int64_t> fastest(graph.nodes.size(), kRowMajor);
  for (NodeId id = 0; id < graph.nodes.size(); ++id) {
    const Node& node = graph[id];
    fastest[id] = inherited_axis(graph, node, fastest);
    for (const NodeId consumer : uses.consumers(id)) {
      const auto* stage = graph[consumer].as<ir::Stage>();
      if (stage != nullptr && stage->fastest >= 0 &&
          node.is<ir::Map, ir::Reduce, ir::Concat, ir::Gather>()) {
        fastest[id] = stage->fastest;
      }
    }
    if (fastest[id] == node.type.rank() - 1) fastest[id] = kRowMajor;
  }
  std::vector<Shape> orders;
  for (NodeId id = 0; id < graph.nodes.size(); ++id) {
    const Node& node = graph[id];
    int64_t axis = fastest[id];
    // A constant can be stored in any order, so it takes that of the arithmetic that reads it.
    if (node.is<ir::Constant>() && !uses.consumers(id).empty() &&
        graph[uses.consumers(id).front()].is<ir::Map>()) {
      axis = fastest[uses.consumers(id).front()];
    }
    Shape order = ir::axis_range(0, node.type.rank());
    if (axis != kRowMajor) {
      const int64_t first = first_merged_axis(graph, uses, id, axis);
      std::rotate(order.begin() + first, order.begin() + axis + 1, order.end());
    }
    // With the heads side by side, the projection that follows reads the result in place.
    orders.push_back(node.is<ir::Attention>() ? Shape{0, 2, 1, 3} : order);
  }
  return orders;
}

Dims strides_in_order(const Dims& shape, const Shape& order) {
  Dims strides(shape.size());
  Dim stride = 1;
  for (size_t i = order.size(); i-- > 0;) {
    strides[order[i]] = stride;
    stride = stride * shape[order[i]];
  }
  return strides;
}

}  // namespace burnish::kernel
