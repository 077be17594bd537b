#include "ops/onnx_node.h"

namespace burnish::ops {
namespace {

Values elements_of(Value list) {
  const Dim count = product(list.shape());
  if (!count.is_constant()) {
    fail<UnsupportedError>("a list of sizes or axes must have a fixed length, not {}",
                           to_string(count));
  }
  const Value flat = cast(reshape(list, {count}), DType::int64);
  Values elements;
  for (int64_t i = 0; i < count.value(); ++i) elements.push_back(slice(flat, 0, i, 1));
  return elements;
}

}  // namespace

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
  for (const Value element : elements_of(input(index))) {
    const Dim above = builder_.read_size(map(Fn::relu, {element}));
    values.push_back(above - builder_.read_size(map(Fn::relu, {map(Fn::neg, {element})}), 0));
  }
  return values;
}

Dims OnnxNode::sizes(size_t index) const {
  if (std::optional<Dims> known = ir::dims_of(input(index))) return *std::move(known);
  Dims values;
  for (const Value element : elements_of(input(index)))
    values.push_back(builder_.read_size(element));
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

DType require_dtype(int64_t code) {
  const std::optional<DType> dtype = onnx::dtype_from_code(code);
  if (!dtype) fail<UnsupportedError>("its type, {}, is not supported", onnx::type_name(code));
  return *dtype;
}

}  // namespace burnish::ops
