#include <algorithm>
#include <set>

#include "ir/functions.h"
#include "ir/rewrite.h"
#include "kernel/prepare.h"

namespace burnish::kernel {
namespace {

using ir::Node;
using ir::NodeId;
using ir::Value;

/// Whether a Map that is the value's only reader would join a product's epilogue.
bool ends_epilogue(const ir::Graph& graph, const ir::Uses& uses, NodeId id) {
  for (; uses.single(id); id = graph[id].inputs[0]) {
    const Node& node = graph[id];
    if (node.is_product()) return true;
    const bool maps = node.is<ir::Map>() && graph.operand(node, 0).type.shape == node.type.shape;
    if (!maps && !node.is<ir::Reshape, ir::Transpose>()) break;
  }
  return false;
}

/// Whether work on each operand takes no more kernels than work on the whole.
bool joins_epilogues(const ir::Graph& graph, const ir::Uses& uses, const Node& concat) {
  return std::ranges::count_if(concat.inputs, [&](NodeId part) {
           return std::ranges::count(concat.inputs, part) > 1 || !ends_epilogue(graph, uses, part);
         }) <= 1;
}

/// The Map of `operands`, one of which is `whole`, as a concat of Maps.
Value spread(const ir::Op& map, const ir::Values& operands, Value whole) {
  const int64_t axis = whole.node().as<ir::Concat>()->axis;
  ir::Values results;
  Dim start = 0;
  for (size_t i = 0; i < whole.node().inputs.size(); ++i) {
    const Value part = whole.operand(i);
    const Dim size = part.shape()[axis];
    ir::Values in = operands;
    for (Value& x : in)
      x = x == whole ? part : x.shape()[axis] == 1 ? x : slice(x, axis, start, size);
    results.push_back(whole.builder->emit(map, in));
    start = start + size;
  }
  return concat(results, axis);
}

}  // namespace

ir::Graph spread_maps_over_concats(ir::Graph graph) {
  const ir::Uses uses(graph);
  const auto is_computed = [&](NodeId id) { return !graph[id].is<ir::Constant>(); };
  std::set<NodeId> concats;
  std::set<NodeId> maps;
  for (NodeId id = 0; id < graph.nodes.size(); ++id) {
    const Node& node = graph[id];
    if (node.is<ir::Concat>() && joins_epilogues(graph, uses, node)) concats.insert(id);
    if (!node.is<ir::Map>() || std::ranges::count_if(node.inputs, is_computed) != 1) continue;
    const NodeId source = *std::ranges::find_if(node.inputs, is_computed);
    const ir::Type& given = graph[source].type;
    if ((concats.contains(source) || maps.contains(source)) && uses.single(source) &&
        given.shape == node.type.shape && size_of(given.dtype) >= size_of(node.type.dtype)) {
      maps.insert(id);
    }
  }
  if (maps.empty()) return graph;
  return ir::Rewriter::run(graph, [&](ir::Rewriter& rewriter, NodeId id) -> std::optional<Value> {
    if (!maps.contains(id)) return std::nullopt;
    const ir::Values operands = rewriter.operands(id);
    const auto whole =
        std::ranges::find_if(operands, [](Value x) { return x.node().is<ir::Concat>(); });
    if (whole == operands.end()) return std::nullopt;
    return spread(graph[id].op, operands, *whole);
  });
}

}  // namespace burnish::kernel
