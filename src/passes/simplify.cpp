// The builder simplifies each node as it is emitted, so these passes only emit the graph again.
#include "ir/rewrite.h"
#include "passes/passes.h"

namespace burnish::passes {

ir::Graph simplify(const ir::Graph& graph) { return ir::Rewriter::run(graph, nullptr); }

ir::Graph specialize(const ir::Graph& graph, const Sizes& sizes) {
  const auto fixed = [&](Dim symbol) {
    const auto found = sizes.find(symbol.name());
    return found == sizes.end() ? symbol : Dim(found->second);
  };
  return ir::Rewriter::run(graph, nullptr, [&](Dim size) { return substitute(size, fixed); });
}

}  // namespace burnish::passes
