// Operators that make tensors, read shapes, or rearrange elements without choosing among them.
#include <algorithm>

#include "core/tensor.h"
#include "ops/onnx_node.h"

namespace burnish::ops {
namespace {

using Kind = ir::Constraint::Kind;

Value tensor_attribute(const OnnxNode& node) {
  const auto& tensor = node.attribute<onnx::TensorData>("value");
  require_dtype(tensor.type_code);
  return node.builder().constant(tensor.weight);
}

Value constant(const OnnxNode& node) {
  ir::Builder& builder = node.builder();
  if (node.has("value")) return tensor_attribute(node);
  if (node.has("value_float")) return builder.scalar(node.real("value_float", 0), DType::float32);
  if (node.has("value_int"))
    return builder.constant(integer_tensor({}, {node.integer("value_int", 0)}));
  if (node.has("value_ints")) {
    const Shape values = node.integers("value_ints", {});
    return builder.constant(integer_tensor({std::ssize(values)}, values));
  }
  if (!node.has("value_floats"))
    fail<UnsupportedError>("string and sparse constants are not supported");
  const auto& values = node.attribute<std::vector<double>>("value_floats");
  const Tensor view(DType::float64, {std::ssize(values)}, values.data(), nullptr);
  return builder.constant(view.converted(DType::float32));
}

Value constant_of_shape(const OnnxNode& node) {
  const Value value =
      node.has("value") ? tensor_attribute(node) : node.builder().scalar(0, DType::float32);
  return broadcast(reshape(value, {}), node.dims(0));
}

Value range(const OnnxNode& node) {
  const Value start = reshape(node.input(0), {});
  const Value delta = reshape(node.input(2), {});
  reshape(node.input(1), {});
  const DType dtype = start.dtype();
  const auto real = [&](size_t index) { return element(node.constant(index), 0).real; };
  Dim length;
  if (is_float(dtype)) {
    length = convert<int64_t>(std::ceil((real(1) - real(0)) / real(2)));
  } else {
    const Dim step = node.dims(2)[0];
    const int sign = step.value() < 0 ? -1 : 1;
    length = ceil_div((node.dims(1)[0] - node.dims(0)[0]) * sign, step * sign);
  }
  const Value positions = cast(iota(node.builder(), max(length, 0)), compute_type(dtype));
  return cast(positions * delta + start, dtype);
}

Value shape(const OnnxNode& node) {
  const Dims& all = node.input(0).shape();
  const auto rank = std::ssize(all);
  const auto bound = [&](int64_t axis) {
    return std::clamp<int64_t>(axis < 0 ? axis + rank : axis, 0, rank);
  };
  const int64_t start = bound(node.integer("start", 0));
  const int64_t end = std::max(start, bound(node.integer("end", rank)));
  return node.builder().dim_values({DType::int64, {end - start}},
                                   {all.begin() + start, all.begin() + end});
}

Value size(const OnnxNode& node) {
  return node.builder().dim_values({DType::int64, {}}, {product(node.input(0).shape())});
}

Value reshape_to(const OnnxNode& node) {
  const Value x = node.input(0);
  Dims target = node.dims(1);
  const bool allow_zero = node.flag("allowzero");
  std::optional<size_t> inferred;
  for (size_t i = 0; i < target.size(); ++i) {
    if (target[i] == -1 && !inferred) {
      inferred = i;
      target[i] = 1;
    } else if (target[i] == 0 && !allow_zero) {
      if (i >= x.shape().size())
        fail("the 0 at position {} copies no axis of {}", i, to_string(x.shape()));
      target[i] = x.shape()[i];
    } else {
      node.builder().require(Kind::at_most, 0, target[i]);
    }
  }
  if (inferred) target[*inferred] = product(x.shape()) / product(target);
  return reshape(x, target);
}

Value flatten(const OnnxNode& node) {
  const Value x = node.input(0);
  const int64_t axis = node.integer("axis", 1) == x.rank() ? x.rank() : node.axis(1, x.rank());
  const auto middle = x.shape().begin() + axis;
  return reshape(x, {product({x.shape().begin(), middle}), product({middle, x.shape().end()})});
}

Value squeeze(const OnnxNode& node) {
  const Value x = node.input(0);
  const std::optional<Shape> axes = node.axes(1, x.rank());
  Dims kept;
  for (int64_t i = 0; i < x.rank(); ++i) {
    const Dim size = x.shape()[i];
    if (axes ? std::ranges::count(*axes, i) > 0 : size == 1) {
      node.builder().require(Kind::equal, size, 1);
      continue;
    }
    // Without axes the rank would depend on the input, so a size that varies must not be 1.
    if (!axes && !size.is_constant()) node.builder().require(Kind::at_most, 2, size);
    kept.push_back(size);
  }
  return reshape(x, kept);
}

Value unsqueeze(const OnnxNode& node) {
  const Value x = node.input(0);
  const int64_t added = std::ssize(node.list(1, "axes").value_or(Dims{}));
  Shape axes = node.axes(1, x.rank() + added).value_or(Shape{});
  std::ranges::sort(axes);
  if (std::ranges::adjacent_find(axes) != axes.end()) fail("an axis is listed twice");
  Dims result = x.shape();
  for (const int64_t axis : axes) result.insert(result.begin() + axis, 1);
  return reshape(x, result);
}

Value permute(const OnnxNode& node) {
  const Value x = node.input(0);
  Shape reversed = ir::axis_range(0, x.rank());
  std::ranges::reverse(reversed);
  return transpose(x, node.integers("perm", reversed));
}

Value expand(const OnnxNode& node) {
  const Value x = node.input(0);
  return broadcast(x, broadcast_shapes(node.builder(), x.shape(), node.dims(1)));
}

Value tile(const OnnxNode& node) {
  const Value x = node.input(0);
  const Dims repeats = node.dims(1);
  if (repeats.size() != x.shape().size())
    fail("it has {} repeats for rank {}", repeats.size(), x.rank());
  Dims spaced;
  Dims repeated;
  Dims result;
  for (size_t i = 0; i < repeats.size(); ++i) {
    spaced.insert(spaced.end(), {1, x.shape()[i]});
    repeated.insert(repeated.end(), {repeats[i], x.shape()[i]});
    result.push_back(repeats[i] * x.shape()[i]);
  }
  return reshape(broadcast(reshape(x, spaced), repeated), result);
}

Value concatenate(const OnnxNode& node) {
  return concat(node.inputs(),
                normalize_axis(node.attribute<int64_t>("axis"), node.input(0).rank()));
}

}  // namespace

OperatorTable shape_operators() {
  return {
      {"Concat", concatenate},  {"Constant", constant}, {"ConstantOfShape", constant_of_shape},
      {"Expand", expand},       {"Flatten", flatten},   {"Range", range},
      {"Reshape", reshape_to},  {"Shape", shape},       {"Size", size},
      {"Squeeze", squeeze},     {"Tile", tile},         {"Transpose", permute},
      {"Unsqueeze", unsqueeze},
  };
}

}  // namespace burnish::ops
