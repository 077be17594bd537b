#include "kernel/gates.h"

#include <algorithm>
#include <map>
#include <set>

#include "ir/functions.h"
#include "ir/rewrite.h"
#include "ir/text.h"
#include "kernel/stems.h"

namespace burnish::kernel {
namespace {

using ir::Node;
using ir::NodeId;
using ir::Value;

/// Each half then has whole 16-byte vectors.
constexpr int64_t kWidthMultiple = 8;

/// Some of a product's columns.
struct Half {
  /// The product, and then the nodes that lead from it to the Slice.
  std::vector<NodeId> chain;
  Dim start;
  Dim size;
  int64_t step = 1;
};

/// The axis that holds the product's columns, in a value of its chain.
int64_t column_axis(const Node& anchor, int64_t rank) {
  return anchor.is<ir::Conv>() ? 1 : rank - 1;
}

bool has_plain_weight(const ir::Graph& graph, const Node& node) {
  if (!node.is<ir::MatMul, ir::Conv>() || !graph.operand(node, 1).is<ir::Constant>()) return false;
  if (is_stem(graph, node)) return false;
  const auto* conv = node.as<ir::Conv>();
  return conv != nullptr ? conv->groups == 1 : graph.operand(node, 1).type.rank() == 2;
}

/// Whether `next` does the same to each column of `value` as it would to that column alone.
bool keeps_columns(const ir::Graph& graph, const Node& anchor, NodeId value, const Node& next) {
  const Dims& shape = graph[value].type.shape;
  if (next.is<ir::Reshape>())
    return anchor.is<ir::MatMul>() && next.type.rank() > 0 &&
           next.type.shape.back() == shape.back();
  const int64_t axis = column_axis(anchor, std::ssize(shape));
  return next.is<ir::Map>() && next.type.shape == shape &&
         std::ranges::all_of(next.inputs, [&](NodeId operand) {
           return operand == value || graph[operand].is<ir::Constant>() ||
                  graph[operand].type.shape[axis] == 1;
         });
}

/// The nearest Maps that depend on `start` element by element.
std::set<NodeId> maps_after(const ir::Graph& graph, const ir::Uses& uses, NodeId start) {
  constexpr size_t kMost = 32;
  std::set<NodeId> found{start};
  for (auto at = found.begin(); at != found.end() && found.size() < kMost; ++at) {
    for (const NodeId reader : uses.consumers(*at)) {
      if (graph[reader].is<ir::Map>() && graph[reader].type.shape == graph[start].type.shape)
        found.insert(reader);
    }
  }
  return found;
}

/// By their Slices: both halves of this product, or nothing.
std::map<NodeId, Half> find_halves(const ir::Graph& graph, const ir::Uses& uses, NodeId id) {
  const Node& anchor = graph[id];
  if (!has_plain_weight(graph, anchor)) return {};
  std::vector<NodeId> chain{id};
  while (uses.single(chain.back()) &&
         keeps_columns(graph, anchor, chain.back(), graph[uses.consumers(chain.back()).front()])) {
    chain.push_back(uses.consumers(chain.back()).front());
  }
  const std::vector<NodeId>& readers = uses.consumers(chain.back());
  if (readers.size() != 2 || uses.is_output(chain.back())) return {};

  Dims shape = graph[chain.back()].type.shape;
  const int64_t axis = column_axis(anchor, std::ssize(shape));
  if (!provably_multiple(shape[axis], 2 * kWidthMultiple)) return {};
  shape[axis] = shape[axis] / 2;
  std::map<NodeId, Half> halves;
  for (const NodeId reader : readers) {
    const auto* slice = graph[reader].as<ir::Slice>();
    if (slice == nullptr || slice->shape != shape) return {};
    const Half half{chain, slice->start[axis], shape[axis], slice->step[axis]};
    // A convolution wants its filters side by side.
    const bool readable = half.step == 1 || (half.step == 2 && anchor.is<ir::MatMul>());
    const auto takes_all = [&](int64_t i) {
      return i == axis || (slice->start[i] == 0 && slice->step[i] == 1);
    };
    if (!readable || (half.start != 0 && half.start != (half.step == 1 ? half.size : 1)) ||
        !std::ranges::all_of(ir::axis_range(0, std::ssize(shape)), takes_all)) {
      return {};
    }
    halves.emplace(reader, half);
  }
  const std::set<NodeId> first = maps_after(graph, uses, readers[0]);
  const bool meet = std::ranges::any_of(maps_after(graph, uses, readers[1]),
                                        [&](NodeId map) { return first.contains(map); });
  return meet ? halves : std::map<NodeId, Half>{};
}

Value compute_half(ir::Rewriter& rewriter, const Half& half) {
  const ir::Graph& graph = rewriter.old();
  ir::Builder& builder = rewriter.builder();
  const Node& anchor = graph[half.chain.front()];
  const auto part = [&](Value x, int64_t axis) {
    return x.shape()[axis] == 1 ? x : slice(x, axis, half.start, half.size, half.step);
  };
  // The Stage keeps the Slice from being folded into a weight of its own.
  const int64_t depth_axis = anchor.is<ir::Conv>() ? 1 : 0;
  const Value weight = builder.emit(ir::Stage{depth_axis}, {rewriter[anchor.inputs[1]]});
  Value y = builder.emit(anchor.op, {rewriter[anchor.inputs[0]], part(weight, 1 - depth_axis)});
  for (size_t i = 1; i < half.chain.size(); ++i) {
    const Node& node = graph[half.chain[i]];
    const int64_t axis = column_axis(anchor, node.type.rank());
    if (node.is<ir::Reshape>()) {
      Dims shape = node.type.shape;
      shape[axis] = half.size;
      y = reshape(y, shape);
      continue;
    }
    ir::Values operands;
    for (const NodeId operand : node.inputs)
      operands.push_back(operand == half.chain[i - 1] ? y : part(rewriter[operand], axis));
    y = builder.emit(node.op, operands);
  }
  return y;
}

/// The steps with which a staged operand runs through a weight, and that weight's type.
std::optional<std::pair<Shape, ir::Type>> weight_layout(const ir::Graph& graph, const Node& stage) {
  const Node& source = graph.operand(stage, 0);
  if (source.is<ir::Constant>()) return std::pair{Shape(source.type.rank(), 1), source.type};
  const auto* slice = source.as<ir::Slice>();
  if (slice == nullptr || !graph.operand(source, 0).is<ir::Stage>()) return std::nullopt;
  return std::pair{slice->step, graph.operand(source, 0).type};
}

}  // namespace

ir::Graph split_gates(const ir::Graph& graph) {
  const ir::Uses uses(graph);
  std::map<NodeId, Half> halves;
  for (NodeId id = 0; id < graph.nodes.size(); ++id) halves.merge(find_halves(graph, uses, id));
  if (halves.empty()) return graph;
  return ir::Rewriter::run(graph, [&](ir::Rewriter& rewriter, NodeId id) -> std::optional<Value> {
    const auto found = halves.find(id);
    if (found == halves.end()) return std::nullopt;
    return compute_half(rewriter, found->second);
  });
}

bool are_twins(const ir::Graph& graph, const Node& first, const Node& second) {
  if (first.is<ir::PackedMatMul>()) return false;
  if (first.inputs[0] != second.inputs[0] || first.type != second.type ||
      first.op.index() != second.op.index() || is_stem(graph, first) ||
      ir::attributes_of(first.op) != ir::attributes_of(second.op)) {
    return false;
  }
  const auto layout = weight_layout(graph, graph.operand(first, 1));
  return layout && layout == weight_layout(graph, graph.operand(second, 1));
}

}  // namespace burnish::kernel
