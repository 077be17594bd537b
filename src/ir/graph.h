#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "ir/op.h"

namespace burnish::ir {

using NodeId = std::uint32_t;
/// Sorted positions in `Graph::source_names`.
using Sources = std::vector<std::uint32_t>;

void merge_sources(Sources& into, const Sources& more);

/// The names of the model's nodes, and of its tensors. It only grows, and copies share it, so a
/// graph and its bodies have one list.
class SourceNames {
 public:
  std::uint32_t add(std::string name) {
    names_->push_back(std::move(name));
    return static_cast<std::uint32_t>(names_->size() - 1);
  }
  const std::string& operator[](size_t position) const { return (*names_)[position]; }
  const std::vector<std::string>& all() const { return *names_; }
  /// The name of the first source, or nothing.
  std::string first_of(const Sources& sources) const {
    return sources.empty() ? "" : (*names_)[sources.front()];
  }

  std::uint32_t add_tensor(std::string name) {
    tensors_->push_back(std::move(name));
    return static_cast<std::uint32_t>(tensors_->size() - 1);
  }
  const std::vector<std::string>& tensors() const { return *tensors_; }

 private:
  using Names = std::vector<std::string>;
  std::shared_ptr<Names> names_ = std::make_shared<Names>();
  std::shared_ptr<Names> tensors_ = std::make_shared<Names>();
};

/// How the names of the symbols that data sets begin. They may be 0.
constexpr std::string_view kDataSymbolPrefix = "_n";

struct Node {
  Op op;
  std::vector<NodeId> inputs;
  Type type;
  /// The nodes of the user's model that this one computes, or helps to.
  Sources sources;
  /// The model's tensors that have this node's elements in row-major order, though perhaps another
  /// shape or float type. They are positions in `SourceNames::tensors`.
  Sources tensors{};

  template <class T>
  const T* as() const {
    return std::get_if<T>(&op);
  }
  template <class... T>
  bool is() const {
    return (std::holds_alternative<T>(op) || ...);
  }
  bool is(Fn fn) const { return is<Map>() && as<Map>()->fn == fn; }
  bool is_product() const { return is<MatMul, Conv, PackedMatMul>(); }
  bool is_anchor() const { return is_product() || is<Attention>(); }
  /// Whether it has kernels of its own, and fuses with nothing.
  bool is_direct() const { return is<Scatter, Cumulate, TopK, Suppress>(); }
};

struct Port {
  std::string name;
  NodeId node = 0;
  /// Of an output: the position of the input whose memory it overwrites, or -1.
  int overwrites = -1;
};

/// What the model needs of the sizes but does not prove. It is checked when they are known.
struct Constraint {
  enum class Kind : std::uint8_t { equal, at_most, broadcasts_to };
  Kind kind = Kind::equal;
  Dim left;
  Dim right;
  std::string origin;

  bool holds(const Sizes& sizes) const;
  /// "n == 768".
  std::string text() const;
};

/// Nodes come after their operands.
struct Graph {
  std::vector<Node> nodes;
  std::vector<Port> inputs;
  std::vector<Port> outputs;
  std::vector<Constraint> constraints;
  SourceNames source_names;

  const Node& operator[](NodeId id) const { return nodes[id]; }
  const Node& operand(const Node& node, size_t index) const { return nodes[node.inputs[index]]; }

  /// Appends the node as it is, after checking it.
  NodeId add(Op op, std::vector<NodeId> operands, Sources sources = {});
};

/// Who reads each node.
class Uses {
 public:
  explicit Uses(const Graph& graph);

  /// Distinct, in order.
  const std::vector<NodeId>& consumers(NodeId id) const { return consumers_[id]; }
  bool is_output(NodeId id) const { return is_output_[id]; }
  /// Whether exactly one node reads it, and the caller does not.
  bool single(NodeId id) const { return consumers_[id].size() == 1 && !is_output_[id]; }

 private:
  std::vector<std::vector<NodeId>> consumers_;
  std::vector<bool> is_output_;
};

/// Drops what no output needs, as a value or for a symbol that it sets. Inputs stay.
Graph remove_dead_nodes(Graph graph);

/// The symbols in the input shapes, in order.
Dims input_symbols(const Graph& graph);

}  // namespace burnish::ir
