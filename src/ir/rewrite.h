// A pass reads the old graph and builds a new one, node by node, in linear time.
#pragma once

#include <functional>
#include <optional>

#include "ir/builder.h"

namespace burnish::ir {

class Rewriter {
 public:
  /// Gives the node's replacement, or nothing to keep it.
  using Rule = std::function<std::optional<Value>(Rewriter&, NodeId)>;

  /// `resize` is applied to the sizes in every node that is kept.
  static Graph run(const Graph& graph, const Rule& rule,
                   const std::function<Dim(Dim)>& resize = nullptr);

  const Graph& old() const { return old_; }
  const Uses& uses() const { return uses_ ? *uses_ : uses_.emplace(old_); }
  Builder& builder() { return builder_; }

  /// The new value of an earlier old node. The old nodes between the ones that a rule asks for and
  /// the one that it replaces become sources of the replacement.
  Value operator[](NodeId id);
  Values operands(NodeId id);

 private:
  explicit Rewriter(const Graph& graph) : old_(graph), builder_(graph.source_names) {}
  Sources replaced_sources(NodeId id) const;

  const Graph& old_;
  mutable std::optional<Uses> uses_;
  Builder builder_;
  Values values_;
  std::vector<NodeId> asked_;
};

}  // namespace burnish::ir
