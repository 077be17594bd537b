#include <algorithm>
#include <map>

#include "ir/functions.h"
#include "ir/rewrite.h"
#include "kernel/index_map.h"
#include "kernel/prepare.h"

namespace burnish::kernel {
namespace {

using ir::map;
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

/// Whether it has [image, group, channel, rows, ...] with more in a group than a few blocks of
/// threads can hold, and becomes [image, channel, rows, ...].
bool has_large_groups(const Node& norm, const Dims& merged) {
  constexpr int64_t kMostHeld = 128 * 1024;
  const Dims& split = norm.type.shape;
  return split.size() >= 5 && merged.size() + 1 == split.size() &&
         norm.as<ir::Norm>()->axes == ir::axis_range(2, norm.type.rank()) &&
         Dims(split.begin() + 3, split.end()) == Dims(merged.begin() + 2, merged.end()) &&
         split[0] == merged[0] && provably_le(kMostHeld, product({split.begin() + 2, split.end()}));
}

/// Each channel's last axis is averaged first, which reads whole vectors and fills the card.
Value normalize_in_stages(Value grouped, const ir::Norm& op, const Dims& merged) {
  const auto group_mean = [&](Value x) {
    Dims lines = grouped.shape();
    lines.back() = 1;
    const Value partial = reshape(reduce(ir::Reduction::mean, x, {x.rank() - 1}), lines);
    Dims split(lines.size(), 1);
    std::copy_n(lines.begin(), 3, split.begin());
    Dims channels(merged.size(), 1);
    std::copy_n(merged.begin(), 2, channels.begin());
    return reshape(broadcast(reduce(ir::Reduction::mean, partial, op.axes), split), channels);
  };
  const Value x = cast(reshape(grouped, merged), compute_type(grouped.dtype()));
  // The two differences have opposite signs, so that each kernel computes its own and none is
  // stored.
  const std::optional<Value> mean = op.center ? std::optional(group_mean(x)) : std::nullopt;
  const Value deviation = mean ? *mean - x : x;
  const Value scale = map(ir::Fn::rsqrt, {group_mean(deviation * deviation) + op.epsilon});
  return map(ir::Fn::mul, grouped.dtype(), {mean ? x - *mean : x, scale});
}

}  // namespace

ir::Graph arrange_group_norms(ir::Graph graph) {
  const auto ends_norm = [&](const Node& node) {
    return node.is<ir::Reshape>() && graph.operand(node, 0).is<ir::Norm>() &&
           only_merges_axes(graph.operand(node, 0).type.shape, node.type.shape);
  };
  if (std::ranges::none_of(graph.nodes, ends_norm)) return graph;
  std::map<NodeId, Value> unmerged;
  return ir::Rewriter::run(graph, [&](ir::Rewriter& rewriter, NodeId id) -> std::optional<Value> {
    const Node& node = graph[id];
    if (ends_norm(node)) {
      const Node& norm = graph.operand(node, 0);
      if (has_large_groups(norm, node.type.shape))
        return normalize_in_stages(rewriter[norm.inputs[0]], *norm.as<ir::Norm>(), node.type.shape);
      unmerged[id] = rewriter[node.inputs[0]];
    }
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
