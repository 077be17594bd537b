// Sequences and optionals, which dissolve into tensors.
#include <algorithm>
#include <numeric>

#include "ir/sizes.h"
#include "ops/item.h"

namespace burnish::ops {
namespace {

using Kind = Item::Kind;
using Need = ir::Constraint::Kind;

/// A longer sequence of equal shapes stays one tensor.
constexpr int64_t kLongestList = 4096;

Dims element_shape(Value stack) { return {stack.shape().begin() + 1, stack.shape().end()}; }

/// The input, which must be a sequence whose elements can be read.
const Item& sequence(const ItemNode& node, size_t index = 0) {
  const Item& item = node.item(index);
  if (!item.is_sequence()) fail("input {} is {}, not a sequence", index, item.description());
  if (item.kind == Kind::tail) {
    fail<UnsupportedError>(
        "it reads a sequence that grows in a loop whose trips are not known when the engine is "
        "built");
  }
  return item;
}

Dim length_of(const Item& item) {
  return item.varies_in_length() ? item.values.back().shape()[0] : Dim(std::ssize(item.values));
}

/// A position in a sequence, counted from the start. `last` is the largest one allowed.
Dim position_of(const ItemNode& node, size_t index, Dim length, Dim last) {
  reshape(node.tensor(index), {});
  const Dim given = node.dims(index).at(0);
  const Dim position = given + length * min(max(-given, 0), 1);
  if (position.is_constant() && last.is_constant() &&
      (position.value() < 0 || position.value() > last.value())) {
    fail("position {} is outside a sequence of length {}", to_string(given), to_string(length));
  }
  node.builder().require(Need::at_most, 0, position);
  node.builder().require(Need::at_most, position, last);
  return position;
}

/// Sizes that may or may not be equal are left to the constraints that stacking them records.
void require_one_shape(const Dims& a, const Dims& b) {
  const auto may_agree = [](Dim x, Dim y) { return x == y || !(x - y).is_constant(); };
  if (std::ranges::equal(a, b, may_agree)) return;
  fail<UnsupportedError>(
      "a length or position is known only at run time, so the sequence's elements must agree in "
      "shape, but they are {} and {}",
      to_string(a), to_string(b));
}

/// Puts `inserted` in place of `removed` elements of a stack.
Item spliced(Value elements, Dim position, int64_t removed, const Values& inserted) {
  const Dim length = elements.shape()[0];
  Values parts{slice(elements, 0, 0, position)};
  if (!inserted.empty()) parts.push_back(ir::stack(inserted));
  parts.push_back(slice(elements, 0, position + removed, length - position - removed));
  return Item::from_stack(concat(parts, 0));
}

Item construct(const ItemNode& node) {
  Item list{Kind::list};
  for (const Item& item : node.items) list.values.push_back(item.tensor());
  return list;
}

Item insert(const ItemNode& node) {
  const Value element = node.tensor(1);
  Item result =
      node.item(0).kind == Kind::tail && !node.has_item(2) ? node.item(0) : sequence(node);
  if (!result.values.empty() && result.values[0].dtype() != element.dtype()) {
    fail("it inserts {} into a sequence of {}", to_string(element.dtype()),
         to_string(result.values[0].dtype()));
  }
  if (result.kind == Kind::ragged && !node.has_item(2)) return result.appended(element);
  const Dim length = length_of(result);
  const Dim position =
      node.has_item(2) && length != 0 ? position_of(node, 2, length, length) : length;
  if (result.varies_in_length() || !position.is_constant()) {
    const Value elements = result.stacked();
    require_one_shape(element_shape(elements), element.shape());
    return spliced(elements, position, 0, {element});
  }
  result.values.insert(result.values.begin() + position.value(), element);
  return result;
}

Item erase(const ItemNode& node) {
  Item result = sequence(node);
  const Dim length = length_of(result);
  if (length == 0) fail("the sequence is empty");
  node.builder().require(Need::at_most, 1, length);
  const Dim position = node.has_item(1) ? position_of(node, 1, length, length - 1) : length - 1;
  if (result.varies_in_length() || !position.is_constant()) {
    return spliced(result.stacked(), position, 1, {});
  }
  result.values.erase(result.values.begin() + position.value());
  return result;
}

Value ragged_element(const Item& sequence, Value position) {
  ir::Builder& builder = *position.builder;
  const Value joined = sequence.values[0];
  const Value sizes = sequence.values[1];
  const Value starts = builder.emit(ir::Cumulate{Reduction::sum, 0}, {sizes}) - sizes;
  const Value first = ir::element_at(starts, position);
  const Dim size = builder.read_size(ir::element_at(sizes, position));
  // The start stays a tensor, so that elements of one size share their kernels' arguments.
  return builder.emit(ir::Gather{sequence.axis}, {joined, iota(builder, size) + first});
}

Item at(const ItemNode& node) {
  const Item& elements = sequence(node);
  const Dim length = length_of(elements);
  if (length == 0) fail("the sequence is empty");
  const Value given = reshape(node.tensor(1), {});
  if (elements.kind == Kind::ragged) return Item::of(ragged_element(elements, given));
  // A position that is data needs no sync, and is clamped as Gather's indices are.
  if (!ir::dims_of(given)) return Item::of(ir::element_at(elements.stacked(), given));
  const Dim position = position_of(node, 1, length, length - 1);
  if (elements.kind == Kind::list && position.is_constant()) {
    return Item::of(elements.values[position.value()]);
  }
  return Item::of(ir::element_at(elements.stacked(), scalar_of(node.builder(), position)));
}

Item length(const ItemNode& node) {
  return Item::of(scalar_of(node.builder(), length_of(sequence(node))));
}

/// Moves one axis to another position, and keeps the order of the rest.
Value move_axis(Value x, int64_t from, int64_t to) {
  Shape perm = ir::axis_range(0, x.rank());
  perm.erase(perm.begin() + from);
  perm.insert(perm.begin() + to, from);
  return transpose(x, perm);
}

Item split_evenly(const ItemNode& node, Value x, int64_t axis, Dim piece) {
  const Dim size = x.shape()[axis];
  node.builder().require(Need::at_most, 1, piece);
  const Dim count = ceil_div(size, max(piece, 1));
  if (count.is_constant() && count.value() <= kLongestList) {
    Item list{Kind::list};
    for (int64_t i = 0; i < count.value(); ++i) {
      list.values.push_back(slice(x, axis, piece * i, min(piece, size - piece * i)));
    }
    return list;
  }
  if (count * piece != size) {
    // The last piece may be shorter.
    ir::Builder& builder = node.builder();
    const Value whole = scalar_of(builder, piece);
    const Value left = scalar_of(builder, size) - iota(builder, count) * whole;
    return {Kind::ragged, {x, map(Fn::min, {left, whole})}, nullptr, axis};
  }
  Dims shape = x.shape();
  shape[axis] = piece;
  shape.insert(shape.begin() + axis, count);
  return Item::from_stack(move_axis(reshape(x, shape), axis, 0));
}

/// Splits by a list of sizes whose length varies.
Item split_unevenly(Value x, int64_t axis, Value sizes) {
  ir::Builder& builder = *x.builder;
  Dims shape = x.shape();
  const std::optional<Dim> each =
      sizes.node().is<ir::Broadcast>() ? ir::formula_of(sizes.operand(0)) : std::nullopt;
  if (each) {
    shape[axis] = *each;
    shape.insert(shape.begin() + axis, sizes.shape()[0]);
    return Item::from_stack(move_axis(reshape(x, shape), axis, 0));
  }
  shape[axis] = builder.read_size(reduce(Reduction::sum, sizes, {0}), shape[axis]);
  builder.require(Need::equal, shape[axis], x.shape()[axis]);
  return {Kind::ragged, {reshape(x, shape), sizes}, nullptr, axis};
}

Item split(const ItemNode& node) {
  const Value x = node.tensor(0);
  const int64_t axis = node.axis(0, x.rank());
  // ONNX ignores keepdims if a size is given. PyTorch's unbind gives the size 1 and relies on it.
  if (!node.has_item(1) || (node.tensor(1).rank() == 0 && ir::dims_of(node.tensor(1)) == Dims{1})) {
    return node.flag("keepdims", true) ? split_evenly(node, x, axis, 1)
                                       : Item::from_stack(move_axis(x, axis, 0));
  }
  if (node.tensor(1).rank() == 0) return split_evenly(node, x, axis, node.sizes(1)[0]);
  if (node.tensor(1).rank() == 1 && !ir::is_static(node.tensor(1).shape())) {
    return split_unevenly(x, axis, cast(node.tensor(1), DType::int64));
  }
  Item list{Kind::list};
  const Dims sizes = node.sizes(1);
  node.builder().require(Need::equal, std::accumulate(sizes.begin(), sizes.end(), Dim(0)),
                         x.shape()[axis]);
  Dim start = 0;
  for (const Dim size : sizes) {
    list.values.push_back(slice(x, axis, start, size));
    start = start + size;
  }
  return list;
}

Item join(const ItemNode& node) {
  const Item& elements = sequence(node);
  if (elements.values.empty()) fail("the sequence is empty");
  const bool is_stack = elements.kind == Kind::stack;
  const bool new_axis = node.flag("new_axis");
  const int64_t rank = elements.values[0].rank() - (is_stack ? 1 : 0) + (new_axis ? 1 : 0);
  const int64_t axis = normalize_axis(node.attribute<int64_t>("axis"), rank);
  if (elements.kind == Kind::ragged && axis == elements.axis && !new_axis) {
    return Item::of(elements.values[0]);
  }
  if (elements.kind == Kind::list) {
    return Item::of(new_axis ? ir::stack(elements.values, axis) : concat(elements.values, axis));
  }
  const Value moved = move_axis(elements.stacked(), 0, axis);
  if (new_axis) return Item::of(moved);
  Dims shape = moved.shape();
  shape[axis + 1] = shape[axis] * shape[axis + 1];
  shape.erase(shape.begin() + axis);
  return Item::of(reshape(moved, shape));
}

/// Runs the body of a SequenceMap on the elements that `pick` takes from each sequence.
Values map_once(const ItemNode& node, const Place& place,
                const std::function<Value(const Item&)>& pick) {
  Items arguments;
  for (const Item& item : node.items) {
    arguments.push_back(Item::of(item.is_sequence() ? pick(item) : place.capture(item.tensor())));
  }
  Values results;
  for (const Item& item : node.import(node.graph("body"), place, arguments, {})) {
    results.push_back(item.tensor());
  }
  return results;
}

Items map_elements(const ItemNode& node) {
  const Dim length = length_of(sequence(node));
  for (size_t i = 1; i < node.items.size(); ++i) {
    if (!node.items[i].is_sequence()) continue;
    node.builder().require(Need::equal, length_of(sequence(node, i)), length);
  }
  Items results(node.graph("body").outputs.size(), {Kind::list});
  if (node.item(0).varies_in_length()) {
    const Values stacks = ir::build_loop(node.builder(), length, {}, [&](const ir::Trip& trip) {
      const auto pick = [&](const Item& item) {
        return ir::element_at(trip.capture(item.stacked()), trip.number);
      };
      return ir::TripResult{{}, map_once(node, {trip.builder, trip.capture}, pick)};
    });
    std::ranges::transform(stacks, results.begin(), Item::from_stack);
    return results;
  }
  for (int64_t i = 0; i < length.value(); ++i) {
    const Values values = map_once(node, node.here(), [&](const Item& item) {
      if (item.kind == Kind::list) return item.values[i];
      return ir::element_at(item.stacked(), scalar_of(node.builder(), i));
    });
    for (size_t k = 0; k < values.size(); ++k) results[k].values.push_back(values[k]);
  }
  return results;
}

Item wrap(const ItemNode& node) { return node.has_item(0) ? node.item(0) : Item{Kind::none}; }

Item has_element(const ItemNode& node) {
  const bool present = node.has_item(0) && node.item(0).kind != Kind::none;
  return Item::of(node.builder().scalar(present ? 1 : 0, DType::boolean));
}

Item unwrap(const ItemNode& node) {
  if (node.item(0).kind == Kind::none) fail("the optional is empty");
  return node.item(0);
}

template <Item (*lower)(const ItemNode&)>
Items one(const ItemNode& node) {
  return {lower(node)};
}

}  // namespace

Item Item::from_stack(Value elements) {
  const Dim length = elements.shape()[0];
  if (!length.is_constant() || length.value() > kLongestList) return {Kind::stack, {elements}};
  Item list{Kind::list};
  for (int64_t i = 0; i < length.value(); ++i) {
    list.values.push_back(ir::element_at(elements, scalar_of(*elements.builder, i)));
  }
  return list;
}

Value Item::tensor() const {
  if (kind != Kind::tensor) fail("it needs a tensor, but is given {}", description());
  return values[0];
}

Value Item::stacked() const {
  if (kind == Kind::stack) return values[0];
  if (kind == Kind::ragged) {
    // The constraint holds only if every element is as large as the largest.
    ir::Builder& builder = *values[0].builder;
    const Dim count = values[1].shape()[0];
    Dims shape = values[0].shape();
    shape[axis] = builder.read_size(map(Fn::relu, {reduce(Reduction::max, values[1], {0})}));
    builder.require(Need::equal, count * shape[axis], values[0].shape()[axis]);
    shape.insert(shape.begin() + axis, count);
    return move_axis(reshape(values[0], shape), axis, 0);
  }
  if (values.empty()) fail("the sequence is empty");
  for (const Value value : values) require_one_shape(values[0].shape(), value.shape());
  return ir::stack(values);
}

Item Item::followed_by(Value more) const {
  if (values.empty()) return from_stack(more);
  require_one_shape(element_shape(stacked()), element_shape(more));
  return from_stack(ir::concat({stacked(), more}, 0));
}

Item Item::appended(Value element) const {
  Dims expected = values[0].shape();
  if (axis < element.rank()) expected[axis] = element.shape()[axis];
  require_one_shape(expected, element.shape());
  Item longer = *this;
  longer.values[0] = ir::concat({values[0], element}, axis);
  const Value size = element.builder->dim_values({DType::int64, {1}}, {element.shape()[axis]});
  longer.values[1] = ir::concat({values[1], size}, 0);
  return longer;
}

std::string Item::description() const {
  if (kind == Kind::tensor) return "a tensor " + to_string(values[0].node().type);
  if (kind == Kind::list) return fmt::format("a sequence of length {}", values.size());
  if (is_sequence()) return "a sequence whose length varies";
  return kind == Kind::none ? "an empty optional" : "nothing";
}

const Item& ItemNode::item(size_t index) const {
  if (!has_item(index)) fail("input {} is missing", index);
  return items[index];
}

ItemOperators sequence_operators() {
  return {
      {"ConcatFromSequence", one<join>},
      {"Optional", one<wrap>},
      {"OptionalGetElement", one<unwrap>},
      {"OptionalHasElement", one<has_element>},
      {"SequenceAt", one<at>},
      {"SequenceConstruct", one<construct>},
      {"SequenceEmpty", [](const ItemNode&) { return Items{{Kind::list}}; }},
      {"SequenceErase", one<erase>},
      {"SequenceInsert", one<insert>},
      {"SequenceLength", one<length>},
      {"SequenceMap", map_elements},
      {"SplitToSequence", one<split>},
  };
}

}  // namespace burnish::ops
