#include "ops/onnx_node.h"

#include <algorithm>

#include "ir/sizes.h"

namespace burnish::ops {

Value OnnxNode::input(size_t index) const {
  const std::optional<Value> value = index < inputs_.size() ? inputs_[index] : std::nullopt;
  if (!value) fail("input {} is missing", index);
  return *value;
}

Values OnnxNode::inputs() const {
  Values values{input(0)};
  for (size_t i = 1; i < inputs_.size(); ++i) values.push_back(input(i));
  return values;
}

Dims OnnxNode::dims(size_t index) const {
  if (std::optional<Dims> known = ir::dims_of(input(index))) return *std::move(known);
  Dims values;
  for (const Value element : elements_of(input(index))) values.push_back(read_integer(element, 1));
  return values;
}

Dims OnnxNode::sizes(size_t index) const {
  // What to tune for: a long axis, unless data sets several.
  constexpr int64_t kAlone = 128;
  constexpr int64_t kOneOfSeveral = 4;
  const Values elements = elements_of(input(index));
  const auto unknown = std::ranges::count(elements, std::optional<Dim>(), ir::formula_of);
  Dims values;
  for (const Value element : elements)
    values.push_back(builder_.read_size(element, unknown == 1 ? kAlone : kOneOfSeveral));
  return values;
}

Tensor OnnxNode::constant(size_t index) const {
  std::optional<Tensor> tensor = ir::constant_of(input(index));
  if (!tensor) fail<UnsupportedError>("input \"{}\" must be a constant", node_.inputs[index]);
  return *std::move(tensor);
}

std::optional<Dims> OnnxNode::list(size_t index, std::string_view attribute) const {
  if (has_input(index)) return dims(index);
  return has(attribute) ? std::optional(ir::to_dims(integers(attribute, {}))) : std::nullopt;
}

std::optional<Shape> OnnxNode::axes(size_t index, int64_t rank) const {
  const std::optional<Dims> given = list(index, "axes");
  if (!given) return std::nullopt;
  if (!ir::is_static(*given)) fail<UnsupportedError>("its axes must be constants");
  Shape result;
  for (const Dim axis : *given) result.push_back(normalize_axis(axis.value(), rank));
  return result;
}

int64_t OnnxNode::axis(int64_t fallback, int64_t rank) const {
  return normalize_axis(integer("axis", fallback), rank);
}

int64_t normalize_axis(int64_t axis, int64_t rank) {
  if (axis < -rank || axis >= rank) fail("axis {} is out of range for rank {}", axis, rank);
  return axis < 0 ? axis + rank : axis;
}

Value checked_indices(Value indices, Dim size) {
  const std::optional<Dims> known = dims_of(indices);
  if (!known || known->empty() || !ir::is_static(*known)) return indices;
  const auto [least, most] = std::ranges::minmax(evaluate(*known, {}));
  const int64_t reach = std::max(most, -1 - least);
  if (reach >= size.range().high) {
    fail("the index {} is out of range for an axis of size {}; correct it, or give a larger shape",
         reach == most ? most : least, to_string(size));
  }
  indices.builder->require(ir::Constraint::Kind::at_most, reach + 1, size);
  return indices;
}

DType require_dtype(int64_t code) {
  const std::optional<DType> dtype = onnx::dtype_from_code(code);
  if (!dtype) fail<UnsupportedError>("its type, {}, is not supported", onnx::type_name(code));
  return *dtype;
}

}  // namespace burnish::ops
