#include "ops/run_time_axes.h"

#include "ir/size_faults.h"

namespace burnish::ops {
namespace {

using ir::map;

Value equals(Value a, Dim b) { return map(Fn::equal, {a, scalar_of(*a.builder, b)}); }
Value both(Value a, Value b) { return map(Fn::logical_and, {a, b}); }

}  // namespace

std::optional<Values> scalars(const OnnxNode& node, size_t index, std::string_view attribute,
                              std::optional<int64_t> length) {
  if (node.has_input(index)) {
    const Value list = node.input(index);
    return elements_of(length && !ir::is_static(list.shape()) ? reshape(list, {*length}) : list);
  }
  if (!node.has(attribute)) return std::nullopt;
  Values values;
  for (const int64_t each : node.integers(attribute, {}))
    values.push_back(scalar_of(node.builder(), each));
  return values;
}

std::optional<Shape> numbers_of(const Values& scalars) {
  Shape numbers;
  for (const Value scalar : scalars) {
    const std::optional<Dim> known = formula_of(scalar);
    if (!known || !known->is_constant()) return std::nullopt;
    numbers.push_back(known->value());
  }
  return numbers;
}

AxisList::AxisList(ir::Builder& builder, const Values& axes, int64_t rank, Repeats repeats)
    : builder_(builder), rank_(rank), valid_(builder.scalar(1, DType::boolean)) {
  const Value count = scalar_of(builder, rank);
  for (const Value given : axes) {
    if (const std::optional<Shape> known = numbers_of({given})) normalize_axis((*known)[0], rank);
    const Value axis = map(Fn::mod, {given, count});
    valid_ = both(valid_, both(less(given, count), less(scalar_of(builder, -rank - 1), given)));
    for (const Value earlier : repeats == Repeats::refused ? axes_ : Values{}) {
      if (earlier == axis) fail("an axis is listed twice");
      valid_ = both(valid_, map(Fn::logical_not, {map(Fn::equal, {earlier, axis})}));
    }
    axes_.push_back(axis);
  }
  if (repeats == Repeats::refused && std::ssize(axes) > rank)
    fail("it lists {} axes for rank {}", axes.size(), rank);
}

Value AxisList::contains(int64_t axis) const {
  Value found = builder_.scalar(0, DType::boolean);
  for (const Value listed : axes_) found = map(Fn::logical_or, {found, equals(listed, axis)});
  return found;
}

Value AxisList::entry_for(int64_t axis, const Values& entries, Value otherwise) const {
  for (size_t i = 0; i < axes_.size(); ++i)
    otherwise = select(equals(axes_[i], axis), entries[i], otherwise);
  return otherwise;
}

Values AxisList::positions_of_the_rest() const {
  Values positions;
  Value next = scalar_of(builder_, 0);
  for (int64_t axis = 0; axis < rank_; ++axis) {
    positions.push_back(select(contains(axis), scalar_of(builder_, -1), next));
    next = select(contains(axis), next, next + 1);
  }
  return positions;
}

Dims AxisList::remove_from(const Dims& shape) const {
  const Values positions = positions_of_the_rest();
  const int64_t removed = std::ssize(axes_);
  Values sizes;
  Dims typical(shape.begin(), shape.end() - removed);
  for (int64_t i = 0; i < rank_ - removed; ++i) {
    Value size = scalar_of(builder_, shape[i]);
    for (int64_t axis = i + 1; axis <= i + removed; ++axis)
      size = select(equals(positions[axis], i), scalar_of(builder_, shape[axis]), size);
    sizes.push_back(size);
  }
  return read_sizes(sizes, typical);
}

Dims AxisList::insert_into(const Dims& shape) const {
  Values sizes;
  for (const Value position : positions_of_the_rest()) {
    Value size = scalar_of(builder_, 1);
    for (int64_t axis = 0; axis < std::ssize(shape); ++axis)
      size = select(equals(position, axis), scalar_of(builder_, shape[axis]), size);
    sizes.push_back(size);
  }
  Dims typical = shape;
  typical.insert(typical.begin(), axes_.size(), 1);
  return read_sizes(sizes, typical);
}

Dim AxisList::read_size(Value size, Dim typical, Dim bound) const {
  if (const std::optional<Dim> known = formula_of(size)) return *known;
  return builder_.read_size(select(valid_, size, scalar_of(builder_, ir::kInvalidAxes)), typical,
                            bound);
}

Dims AxisList::read_sizes(const Values& sizes, const Dims& typical) const {
  Dims result;
  for (size_t i = 0; i < sizes.size(); ++i) result.push_back(read_size(sizes[i], typical[i]));
  return result;
}

}  // namespace burnish::ops
