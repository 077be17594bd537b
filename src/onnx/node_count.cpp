#include "onnx/node_count.h"

#include <algorithm>
#include <array>
#include <map>

namespace burnish::onnx {
namespace {

class NodeCounter {
 public:
  explicit NodeCounter(const Model& model) {
    for (const Function& function : model.functions)
      bodies_[{function.domain, function.name, function.overload}] = &function.body;
  }

  /// A function that calls itself, or lies too deep, is left for the importer to refuse.
  std::int64_t count(const Graph& graph, int depth) {
    if (depth > kDeepestNesting) return 0;
    const auto [entry, added] = counts_.try_emplace(&graph, 0);
    if (!added) return entry->second;
    std::int64_t total = 0;
    for (const Node& node : graph.nodes) {
      const auto body = bodies_.find({node.domain, node.op_type, node.overload});
      if (body != bodies_.end()) total += count(*body->second, depth + 1);
      for (const auto& attribute : node.attributes) {
        if (const auto* inner = std::get_if<Subgraph>(&attribute.second))
          total += count(**inner, depth + 1);
      }
      total = std::min(total + 1, kMostNodes + 1);
    }
    return entry->second = total;
  }

 private:
  std::map<std::array<std::string_view, 3>, const Graph*> bodies_;
  std::map<const Graph*, std::int64_t> counts_;
};

}  // namespace

bool has_too_many_nodes(const Model& model) {
  return NodeCounter(model).count(model, 0) > kMostNodes;
}

}  // namespace burnish::onnx
