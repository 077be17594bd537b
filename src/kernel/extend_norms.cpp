#include <algorithm>
#include <map>

#include "ir/functions.h"
#include "ir/rewrite.h"
#include "kernel/index_map.h"
#include "kernel/prepare.h"

namespace burnish::kernel {
namespace {

using ir::Node;
using ir::NodeId;
using ir::Value;

bool only_merges_axes(const Dims& from, const Dims& to) {
  return std::ranges::all_of(match_axes(from, to), [](const AxisGroup& group) {
    return group.to_end == group.to_begin + 1;
  });
}

/// A value that broadcasts to `merged`, as one that broadcasts to `split`.
Value with_split_axes(Value x, const Dims& split, const Dims& merged) {
  Dims shape(split.size(), 1);
  for (const AxisGroup& group : match_axes(split, merged)) {
    if (x.shape()[group.to_begin] == 1) continue;
    for (size_t i = group.from_begin; i < group.from_end; ++i) shape[i] = split[i];
  }
  return reshape(x, shape);
}

}  // namespace

ir::Graph extend_norms(ir::Graph graph) {
  const auto ends_norm = [&](const Node& node) {
    return node.is<ir::Reshape>() && graph.operand(node, 0).is<ir::Norm>() &&
           only_merges_axes(graph.operand(node, 0).type.shape, node.type.shape);
  };
  if (std::ranges::none_of(graph.nodes, ends_norm)) return graph;
  std::map<NodeId, Value> unmerged;
  return ir::Rewriter::run(graph, [&](ir::Rewriter& rewriter, NodeId id) -> std::optional<Value> {
    const Node& node = graph[id];
    if (ends_norm(node)) unmerged[id] = rewriter[node.inputs[0]];
    const auto is_unmerged = [&](NodeId operand) { return unmerged.contains(operand); };
    const auto found = std::ranges::find_if(node.inputs, is_unmerged);
    if (!node.is<ir::Map>() || found == node.inputs.end()) return std::nullopt;
    const Dims split = unmerged[*found].shape();
    ir::Values operands;
    for (const NodeId operand : node.inputs) {
      if (graph[operand].is<ir::Constant>() && graph[*found].type.shape == node.type.shape) {
        operands.push_back(with_split_axes(rewriter[operand], split, node.type.shape));
      } else if (is_unmerged(operand) && unmerged[operand].shape() == split &&
                 graph[operand].type.shape == node.type.shape) {
        operands.push_back(unmerged[operand]);
      } else {
        return std::nullopt;
      }
    }
    unmerged[id] = rewriter.builder().emit(node.op, operands);
    return reshape(unmerged[id], node.type.shape);
  });
}

}  // namespace burnish::kernel
