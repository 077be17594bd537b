#include "onnx/order.h"

#include <algorithm>

#include "core/fail.h"

namespace burnish::onnx {

std::vector<const Graph*> subgraphs_of(const Node& node) {
  std::vector<const Graph*> graphs;
  for (const auto& attribute : node.attributes) {
    const auto* graph = std::get_if<Subgraph>(&attribute.second);
    if (graph != nullptr && *graph) graphs.push_back(graph->get());
  }
  return graphs;
}

std::vector<std::string_view> Orders::reads_of(const Node& node, int depth) {
  std::vector<std::string_view> names(node.inputs.begin(), node.inputs.end());
  for (const Graph* graph : subgraphs_of(node)) {
    const std::vector<std::string_view>& captured = find(*graph, depth + 1).captured;
    names.insert(names.end(), captured.begin(), captured.end());
  }
  return names;
}

const Order& Orders::find(const Graph& graph, int depth) {
  if (const auto found = known_.find(&graph); found != known_.end()) return found->second;
  if (depth > kDeepestNesting) fail("subgraphs are nested more than {} deep", kDeepestNesting);
  std::unordered_map<std::string_view, const Node*> producers;
  for (const ValueInfo& input : graph.inputs) producers[input.name] = nullptr;
  for (const TensorData& tensor : graph.initializers) producers[tensor.name] = nullptr;
  for (const Node& node : graph.nodes) {
    for (const std::string& name : node.outputs) producers[name] = &node;
  }

  struct Visit {
    const Node* node;
    std::vector<std::string_view> reads;
    size_t next = 0;
  };
  Order order;
  std::vector<Visit> path;
  std::vector<bool> seen(graph.nodes.size());
  bool sorted = true;
  const auto visit = [&](std::string_view name) {
    if (name.empty()) return;
    const bool first = order.needed.insert(name).second;
    const auto found = producers.find(name);
    if (found == producers.end() && first) order.captured.push_back(name);
    if (found == producers.end() || found->second == nullptr) return;
    const Node* producer = found->second;
    sorted = sorted && (path.empty() || producer < path.back().node);
    if (seen[producer - graph.nodes.data()]) return;
    seen[producer - graph.nodes.data()] = true;
    path.push_back({producer, reads_of(*producer, depth)});
  };
  for (const ValueInfo& output : graph.outputs) {
    for (visit(output.name); !path.empty();) {
      Visit& top = path.back();
      if (top.next < top.reads.size()) {
        visit(top.reads[top.next++]);
      } else {
        order.nodes.push_back(top.node);
        path.pop_back();
      }
    }
  }
  if (sorted) std::ranges::sort(order.nodes);
  return known_[&graph] = std::move(order);
}

}  // namespace burnish::onnx
