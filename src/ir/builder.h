// Builds a graph that is simplified as it grows.
#pragma once

#include <deque>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "core/string_index.h"
#include "ir/graph.h"

namespace burnish::ir {

class Builder;

/// A node of the graph being built.
struct Value {
  Builder* builder = nullptr;
  NodeId id = 0;

  const Node& node() const;
  DType dtype() const { return node().type.dtype; }
  const Dims& shape() const { return node().type.shape; }
  int64_t rank() const { return node().type.rank(); }
  Value operand(size_t index) const { return {builder, node().inputs[index]}; }
  friend bool operator==(Value, Value) = default;
};

using Values = std::vector<Value>;

/// `emit` removes no-ops, folds constants and shape arithmetic, and shares common subexpressions.
class Builder {
 public:
  Builder() = default;
  explicit Builder(const SourceNames& names) { graph_.source_names = names; }
  /// A builder for a body, with the same source names, sources and supply of symbols.
  Builder nested() const;

  Value input(const std::string& name, Type type);
  Value constant(const WeightRef& weight);
  Value constant(const Tensor& tensor) { return constant(resident_weight(tensor)); }
  Value scalar(double value, DType dtype);
  /// An integer tensor with these elements: a Constant if they are all numbers.
  Value dim_values(Type type, Dims values);
  Value emit(const Op& op, const Values& operands);

  /// A symbol for a size that data sets. It may be 0.
  Dim fresh_symbol(int64_t high = kUnbounded);
  /// The one element of an integer or boolean tensor, which must not be negative, as a size. It is
  /// a formula where one is known, and else a symbol that a ReadSize sets.
  Dim read_size(Value value, Dim typical = 1, Dim bound = -1);

  /// Throws if the constraint cannot hold, and records it unless it must.
  void require(Constraint::Kind kind, Dim left, Dim right);

  /// Sets the model nodes that the nodes emitted from now on stand for.
  void set_sources(Sources sources) { sources_ = std::move(sources); }
  void add_sources(Value value, const Sources& sources);
  void add_tensors(Value value, const Sources& tensors);
  SourceNames& source_names() { return graph_.source_names; }
  void add_constraint(Constraint constraint);

  const Node& node(NodeId id) const { return nodes_[id]; }
  NodeId size() const { return static_cast<NodeId>(nodes_.size()); }

  void output(const std::string& name, Value value) { graph_.outputs.push_back({name, value.id}); }
  Graph finish();

 private:
  Value append(Op op, const Values& operands, Type type);

  Graph graph_;
  std::deque<Node> nodes_;  // References to nodes stay valid while more are added.
  Sources sources_;
  StringIndex known_;
  std::unordered_map<std::string, size_t> known_constraints_;
  std::unordered_map<NodeId, Dim> read_sizes_;
  std::shared_ptr<int64_t> symbol_count_ = std::make_shared<int64_t>();
};

inline const Node& Value::node() const { return builder->node(id); }

/// The elements, if the value is a constant.
std::optional<Tensor> constant_of(Value value);
/// The elements, if the value is a small integer tensor known from the input sizes.
std::optional<Dims> dims_of(Value value);
/// The one value of a constant that is in memory and has all its elements equal.
std::optional<Scalar> uniform_value(const Node& node);

}  // namespace burnish::ir
