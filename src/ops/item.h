// The values of ONNX that are more than one tensor, and the operators that take them or hold
// graphs. Sequences and optionals exist only during import.
#pragma once

#include "ir/bodies.h"
#include "ops/onnx_node.h"

namespace burnish::ops {

/// An optional that holds something is that thing.
struct Item {
  enum class Kind : std::uint8_t {
    tensor,
    list,     ///< A sequence of known length, with a value for each element.
    stack,    ///< A sequence whose length varies, as one tensor with the elements on axis 0.
    ragged,   ///< The same for unequal elements: they are joined on `axis`, and then their sizes.
    tail,     ///< A sequence that a loop only appends to, with the values added on this trip.
    none,     ///< An empty optional.
    omitted,  ///< An input that was left out.
    lost,     ///< What an unsupported node gives. Its readers cannot be checked further.
  };
  Kind kind = Kind::omitted;
  Values values;
  const Item* head = nullptr;  ///< For a tail, the sequence as it was before the loop.
  int64_t axis = 0;

  static Item of(Value tensor) { return {Kind::tensor, {tensor}}; }
  /// A list if the first size is a small number, and else a stack.
  static Item from_stack(Value elements);

  bool varies_in_length() const { return kind == Kind::stack || kind == Kind::ragged; }
  bool is_sequence() const {
    return kind == Kind::list || kind == Kind::tail || varies_in_length();
  }
  /// Throws unless it is a tensor.
  Value tensor() const;
  /// The elements of a sequence as one tensor. They must agree in shape.
  Value stacked() const;
  /// The sequence with more elements, which lie along axis 0 and have the shape of its own.
  Item followed_by(Value more) const;
  /// A ragged sequence with one more element.
  Item appended(Value element) const;
  /// Whether both are of one kind and have as many values.
  bool same_form(const Item& other) const {
    return kind == other.kind && values.size() == other.values.size() && head == other.head &&
           axis == other.axis;
  }
  /// "a sequence of 3 tensors".
  std::string description() const;
};

using Items = std::vector<Item>;

/// Where the nodes of a subgraph go, and how values of the node's own graph get there.
struct Place {
  ir::Builder& builder;
  ir::Capture capture;
};

struct ItemNode : OnnxNode {
  Items items;
  /// For each output, whether anything reads it.
  std::vector<bool> needed;
  /// Imports a subgraph, and gives its outputs. Those that `wanted` marks false come back omitted.
  std::function<Items(const onnx::Graph&, const Place&, const Items& arguments,
                      const std::vector<bool>& wanted)>
      import;
  /// Whether to assume that a condition holds. If the rest of the model does not accept the
  /// outcome, the import starts again and this gives the other answer.
  std::function<bool(Dim condition)> guess;

  const Item& item(size_t index) const;
  Value tensor(size_t index) const { return item(index).tensor(); }
  bool has_item(size_t index) const {
    return index < items.size() && items[index].kind != Item::Kind::omitted;
  }
  const onnx::Graph& graph(std::string_view name) const { return *attribute<onnx::Subgraph>(name); }
  Place here() const { return {builder(), std::identity()}; }
};

using ItemOperators = std::map<std::string, std::function<Items(const ItemNode&)>, std::less<>>;

ItemOperators control_flow_operators();
ItemOperators flex_attention_operators();
ItemOperators sequence_operators();

}  // namespace burnish::ops
