#include "ops/old_opsets.h"

#include <algorithm>
#include <cctype>

#include "core/tensor.h"
#include "ops/onnx_node.h"

namespace burnish::ops {
namespace {

/// The opset from which each of these operators has meant what it does in opset 7.
const std::map<std::string_view, int64_t> kChanged{
    {"GlobalLpPool", 2}, {"LpPool", 2}, {"Upsample", 7}};

/// Appends axes of size 1, so that NumPy's broadcasting lines `x` up with `axis` of `target`.
Value starting_at(Value x, int64_t axis, Value target) {
  if (axis + x.rank() > target.rank()) {
    fail("{} does not fit into {} from axis {}", to_string(x.shape()), to_string(target.shape()),
         axis);
  }
  Dims shape = x.shape();
  shape.resize(target.rank() - axis, 1);
  return reshape(x, shape);
}

/// ONNX's number for a type that it spells as "INT32".
int64_t type_code(const std::string& name) {
  constexpr int64_t kLastOldType = 15;
  const auto same_letter = [](unsigned char a, unsigned char b) { return std::tolower(a) == b; };
  for (int64_t code = 1; code <= kLastOldType; ++code) {
    if (std::ranges::equal(name, onnx::type_name(code), same_letter)) return code;
  }
  fail("\"{}\" is not an element type; use a name such as FLOAT or INT32", name);
}

}  // namespace

void upgrade(onnx::Node& node, std::vector<std::optional<Value>>& inputs, int64_t opset) {
  const std::string& op = node.op_type;
  if (const auto found = kChanged.find(op); found != kChanged.end() && opset < found->second) {
    fail<UnsupportedError>(
        "its form before opset {} is not supported; convert the model with onnx.version_converter",
        found->second);
  }
  const std::optional<Value> first = inputs.empty() ? std::nullopt : inputs[0];
  if (!first) return;
  const OnnxNode old(node, inputs, opset, *first->builder);
  if ((op == "BatchNormalization" || op == "Dropout") && !old.flag("is_test")) {
    fail<UnsupportedError>("is_test is 0, and Burnish does not train");
  }
  if (old.flag("broadcast") && old.has("axis")) {
    const Value second = old.input(1);
    inputs[1] = starting_at(second, old.axis(0, first->rank()), *first);
  }
  if (op == "PRelu" && old.input(1).rank() == 1 && first->rank() > 1) {
    inputs[1] = starting_at(old.input(1), 1, *first);
  }
  if (op == "Reshape" && opset < 5) {
    const Shape& shape = old.attribute<Shape>("shape");
    inputs = {first, old.builder().constant(integer_tensor({std::ssize(shape)}, shape))};
    node.inputs = {node.inputs[0], "shape"};
  }
  if (op == "Cast" && opset < 6)
    node.attributes["to"] = type_code(old.attribute<std::string>("to"));
  if (op == "Selu" && opset < 6) {
    node.attributes.try_emplace("alpha", double{1.6732F});
    node.attributes.try_emplace("gamma", double{1.0507F});
  }
  if (op == "Concat") node.attributes.try_emplace("axis", int64_t{1});
}

}  // namespace burnish::ops
