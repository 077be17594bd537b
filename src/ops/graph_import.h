#pragma once

#include <string_view>
#include <unordered_map>
#include <vector>

#include "ops/item.h"

namespace burnish::ops {

/// The branches that are assumed where an If cannot keep both, and the search over them.
class Guesses {
 public:
  explicit Guesses(const Sizes& typical) : typical_(typical) {}

  bool empty() const { return made_.empty(); }
  /// The first guess is what the condition comes to at the sizes that the engine is tuned for.
  bool holds(const onnx::Node& node, Dim condition);
  /// Changes the latest guess that has not been changed, and forgets those after it.
  bool advance();

 private:
  const Sizes& typical_;
  std::vector<const onnx::Node*> made_;
  std::unordered_map<const onnx::Node*, bool> flipped_;
};

using NamedItems = std::unordered_map<std::string_view, Item>;

/// Imports the nodes that the model's outputs need, and gives those outputs.
Items import_graph(const onnx::Model& model, NamedItems inputs, ir::Builder& builder,
                   Guesses& guesses);

}  // namespace burnish::ops
