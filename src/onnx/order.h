// Which nodes of a graph are needed, and in what order. Files are not always sorted.
#pragma once

#include <string_view>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "onnx/model.h"

namespace burnish::onnx {

struct Order {
  /// The nodes that the outputs depend on, each after its producers.
  std::vector<const Node*> nodes;
  /// The names that those nodes, their subgraphs or the outputs read.
  std::unordered_set<std::string_view> needed;
  /// Those of them that the graph takes from the graphs around it.
  std::vector<std::string_view> captured;
};

/// Works out each graph's order once. The graphs must outlive it.
class Orders {
 public:
  const Order& of(const Graph& graph) { return find(graph, 0); }

 private:
  const Order& find(const Graph& graph, int depth);
  std::vector<std::string_view> reads_of(const Node& node, int depth);

  std::unordered_map<const Graph*, Order> known_;
};

std::vector<const Graph*> subgraphs_of(const Node& node);

}  // namespace burnish::onnx
