#include "kernel/fusion.h"

#include <algorithm>
#include <set>

#include "ir/text.h"
#include "kernel/coded_products.h"
#include "kernel/gates.h"
#include "kernel/index_map.h"

namespace burnish::kernel {
namespace {

using ir::Node;
using ir::NodeId;

constexpr size_t kLongestEpilogue = 32;
/// Bounds the size of a kernel, and the recursion that builds it.
constexpr int kLargestKernel = 96;
constexpr NodeId kSeveral = ~NodeId{0};

/// How a value that is not stored reaches the stores that need it.
struct Path {
  NodeId group = kSeveral;
  /// The nearest node downstream that changes the index. Values with one site share an index.
  NodeId site = kSeveral;
  bool repeated = false;     // An element is read many times, through a broadcast or a window.
  bool guarded = false;      // It is read only under a condition.
  bool in_reduction = true;  // Every way passes through a reduction.
  int depth = 0;
};

Path merge(const Path& a, const Path& b) {
  return {a.group == b.group ? a.group : kSeveral,
          a.site == b.site ? a.site : kSeveral,
          a.repeated || b.repeated,
          a.guarded || b.guarded,
          a.in_reduction && b.in_reduction,
          std::max(a.depth, b.depth)};
}

class Grouper {
 public:
  Grouper(const ir::Graph& graph, const ir::Uses& uses, const Target& target)
      : graph_(graph),
        uses_(uses),
        for_gpu_(target.vector_operands),
        paths_(graph.nodes.size()),
        epilogue_of_(graph.nodes.size()),
        statistic_of_(graph.nodes.size()),
        is_row_(graph.nodes.size()) {}

  std::map<NodeId, Group> run() {
    // Going backwards, the later of two anchors takes the sum of both.
    for (auto id = static_cast<NodeId>(graph_.nodes.size()); id-- > 0;) {
      if (graph_[id].is_product()) grow_epilogue(id);
    }
    for (NodeId id = 0; id < graph_.nodes.size(); ++id) trace_statistics(id);
    for (auto id = static_cast<NodeId>(graph_.nodes.size()); id-- > 0;) {
      if (!graph_[id].is<ir::Input, ir::Constant>()) place(id);
    }
    return std::move(groups_);
  }

 private:
  /// Storing such a value would only take more bytes, so each of its readers repeats it.
  bool widens(NodeId id) const {
    const Node& node = graph_[id];
    return decodes(graph_, node) || (node.is(ir::Fn::cast) && node.type.dtype == DType::float32 &&
                                     is_half(graph_.operand(node, 0).type.dtype));
  }

  /// The longest run of Maps after `start` of which only the last is read elsewhere.
  std::vector<NodeId> closed_maps(NodeId start) const {
    std::set<NodeId> waiting(uses_.consumers(start).begin(), uses_.consumers(start).end());
    std::vector<NodeId> run;
    size_t closed = 0;
    while (!waiting.empty() && run.size() < kLongestEpilogue) {
      const NodeId next = waiting.extract(waiting.begin()).value();
      const Node& node = graph_[next];
      if (!node.is<ir::Map>() || epilogue_of_[next] || node.type.shape != graph_[start].type.shape)
        break;
      run.push_back(next);
      if (waiting.empty()) closed = run.size();
      waiting.insert(uses_.consumers(next).begin(), uses_.consumers(next).end());
    }
    run.resize(closed);
    return run;
  }

  void grow_epilogue(NodeId anchor) {
    std::vector<NodeId> members{anchor};
    // Only a stem's pool outlives decomposition.
    if (uses_.single(anchor) && graph_[uses_.consumers(anchor).front()].is<ir::Pool>())
      members.push_back(uses_.consumers(anchor).front());
    // Moves at the end are left to the readers, who get them for nothing.
    size_t useful = members.size();
    while (members.size() < kLongestEpilogue) {
      const NodeId last = members.back();
      if (const std::vector<NodeId> maps = closed_maps(last); !maps.empty()) {
        members.insert(members.end(), maps.begin(), maps.end());
        size_t left_out = 0;
        while (left_out < maps.size() && widens(maps[maps.size() - 1 - left_out])) ++left_out;
        if (maps.size() > left_out) useful = members.size() - left_out;
        continue;
      }
      if (!uses_.single(last)) break;
      const NodeId next = uses_.consumers(last).front();
      if (!uses_.is_output(next) && !graph_[next].is<ir::Reshape, ir::Transpose>()) break;
      members.push_back(next);
      if (uses_.is_output(next)) useful = members.size();
    }
    if (for_gpu_ && join_twin(members)) return;
    members.resize(useful);
    Group& group = groups_[members.back()];
    group.anchor = anchor;
    for (const NodeId member : members) {
      epilogue_of_[member] = members.back();
      if (is_view(graph_[member])) group.moves.push_back(member);
    }
  }

  /// Adds an anchor and its epilogue to the group of its twin, if only that reads the result, and
  /// reads each element at the row and column that made it.
  bool join_twin(const std::vector<NodeId>& members) {
    const std::vector<NodeId>& readers = uses_.consumers(members.back());
    const std::optional<NodeId> root = readers.empty() ? std::nullopt : epilogue_of_[readers[0]];
    if (!root) return false;
    Group& group = groups_[*root];
    if (group.second_anchor || !are_twins(graph_, graph_[group.anchor.value()], graph_[members[0]]))
      return false;
    std::vector<NodeId> moves;
    std::ranges::copy_if(members, std::back_inserter(moves),
                         [&](NodeId member) { return is_view(graph_[member]); });
    const auto move_alike = [&](NodeId a, NodeId b) {
      return ir::attributes_of(graph_[a].op) == ir::attributes_of(graph_[b].op);
    };
    const auto lines_up = [&](NodeId reader) {
      const auto moved = std::ranges::lower_bound(group.moves, reader);
      return epilogue_of_[reader] == root && graph_[reader].is<ir::Map>() &&
             graph_[reader].type.shape == graph_[members.back()].type.shape &&
             std::equal(moves.begin(), moves.end(), group.moves.begin(), moved, move_alike);
    };
    if (!std::ranges::all_of(readers, lines_up)) return false;
    group.second_anchor = members[0];
    for (const NodeId member : members) epilogue_of_[member] = root;
    return true;
  }

  /// Marks the Maps of a reduction's result, and those that spread such a result over its rows.
  void trace_statistics(NodeId id) {
    const Node& node = graph_[id];
    if (node.is<ir::Reduce>()) statistic_of_[id] = id;
    if (!node.is<ir::Map, ir::Stage>() || epilogue_of_[id]) return;
    for (const NodeId operand : node.inputs) {
      const std::optional<NodeId> reduction = statistic_of_[operand];
      if (graph_[operand].type.shape == node.type.shape) {
        if (reduction) statistic_of_[id] = reduction;
        if (is_row_[operand]) is_row_[id] = true;
      } else if (reduction && reduced_shape(*reduction) == node.type.shape) {
        is_row_[id] = true;
      }
    }
  }

  const Dims& reduced_shape(NodeId reduction) const {
    return graph_.operand(graph_[reduction], 0).type.shape;
  }

  Path path_through(NodeId consumer, NodeId id) const {
    const Node& reader = graph_[consumer];
    Path path = paths_[consumer];
    ++path.depth;
    if (reader.is<ir::Reduce>()) {
      return {path.group, path.group, false, false, true, path.depth};
    }
    if (reader.is<ir::Map, ir::Stage>()) {
      path.repeated |= graph_[id].type.shape != reader.type.shape;
      return path;
    }
    if (path.site != kSeveral) path.site = consumer;
    path.guarded |= reader.is<ir::Pad, ir::Window, ir::Concat>();
    path.repeated |= reader.is<ir::Broadcast, ir::Window, ir::Gather>();
    return path;
  }

  void place(NodeId id) {
    if (const std::optional<NodeId> group = epilogue_of_[id]) {
      paths_[id] = {*group, id, false, false, false, 0};
      return;
    }
    std::optional<Path> path;
    for (const NodeId consumer : uses_.consumers(id)) {
      path = path ? merge(*path, path_through(consumer, id)) : path_through(consumer, id);
    }
    if (path && can_inline(id, *path)) {
      paths_[id] = *path;
      if (!is_view(graph_[id]) && path->group != kSeveral) ++sizes_[path->group];
      return;
    }
    paths_[id] = {id, id, false, false, false, 0};
    Group& group = groups_[id];
    if (graph_[id].is<ir::Reduce>()) group.reduction = id;
  }

  bool can_inline(NodeId id, const Path& path) {
    const Node& node = graph_[id];
    if (node.is<ir::Stage, ir::Attention>() || node.is_direct() || path.depth > kLargestKernel)
      return false;
    if (is_view(node) || node.is<ir::Iota, ir::DimValue>() || widens(id)) return true;
    if (path.group == kSeveral || path.site == kSeveral || sizes_[path.group] > kLargestKernel)
      return false;
    // A stored concat lends its slices to its operands, which costs less than any fusion.
    const NodeId reader = uses_.consumers(id).front();
    if (graph_[reader].is<ir::Concat>() && groups_.contains(reader)) return false;
    if (node.is<ir::Concat>() && graph_[reader].is<ir::Stage>() && !uses_.is_output(reader))
      return false;
    if (node.is<ir::Reduce>()) return join_reduction(id, path);
    if (is_row_[id] && path.site != path.group) return false;
    const auto is_real = [&](NodeId value) { return is_float(graph_[value].type.dtype); };
    const bool cheap =
        node.is(ir::Fn::cast) || statistic_of_[id] || (!is_real(id) && !is_real(node.inputs[0]));
    return cheap || !path.repeated;
  }

  /// A kernel has one inner domain, and a reduction's result must not depend on the place in it.
  bool join_reduction(NodeId id, const Path& path) {
    Group& group = groups_[path.group];
    const Node& root = graph_[path.group];
    if (path.guarded || group.anchor || root.is<ir::Concat, ir::Scatter>()) return false;
    const bool aligned = path.site == path.group;
    if (!group.reduction) {
      const bool rows = aligned && root.type.shape == reduced_shape(id);
      if (path.repeated && !rows) return false;
      group.reduction = id;
      group.stores_rows = rows;
      return true;
    }
    const NodeId first = *group.reduction;
    if (reduced_shape(id) != reduced_shape(first) ||
        graph_[id].as<ir::Reduce>()->axes != graph_[first].as<ir::Reduce>()->axes) {
      return false;
    }
    if (group.stores_rows || path.in_reduction) return aligned;
    return !path.repeated && path.site == paths_[first].site;
  }

  const ir::Graph& graph_;
  const ir::Uses& uses_;
  bool for_gpu_;
  std::map<NodeId, Group> groups_;
  std::map<NodeId, int> sizes_;
  std::vector<Path> paths_;
  std::vector<std::optional<NodeId>> epilogue_of_;
  std::vector<std::optional<NodeId>> statistic_of_;
  std::vector<bool> is_row_;
};

}  // namespace

std::map<NodeId, Group> choose_groups(const ir::Graph& graph, const ir::Uses& uses,
                                      const Target& target) {
  return Grouper(graph, uses, target).run();
}

}  // namespace burnish::kernel
