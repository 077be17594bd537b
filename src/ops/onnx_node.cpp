#include "ops/onnx_node.h"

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
  std::optional<Dims> values = ir::dims_of(input(index));
  if (!values) {
    fail<UnsupportedError>(
        "input \"{}\" must be integers that follow from the input shapes, not "
        "from the inputs' values",
        node_.inputs[index]);
  }
  return *std::move(values);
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

const OperatorTable& operator_table() {
  static const OperatorTable table = [] {
    OperatorTable all = elementwise_operators();
    all.merge(shape_operators());
    all.merge(indexing_operators());
    all.merge(reduction_operators());
    all.merge(linear_operators());
    return all;
  }();
  return table;
}

}  // namespace burnish::ops
