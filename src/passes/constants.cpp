#include "passes/constants.h"

#include <algorithm>
#include <array>

#include "core/tensor.h"
#include "ir/functions.h"

namespace burnish::passes {

using namespace ir;

std::optional<double> uniform_real(const Node& node) {
  const std::optional<Scalar> value = uniform_value(node);
  return value && is_float(node.type.dtype) ? std::optional(value->real) : std::nullopt;
}

std::optional<ScalarOperand> scalar_operand(const Graph& graph, const Node& node) {
  for (const size_t side : {1, 0}) {
    const Node& operand = graph.operand(node, side);
    if (!operand.is<Constant>() || product(operand.type.shape) != 1) continue;
    if (const std::optional<double> value = uniform_real(operand)) {
      return ScalarOperand{node.inputs[1 - side], *value};
    }
  }
  return std::nullopt;
}

WeightRef layer_weights(const Graph& graph, const Node& anchor) {
  if (!anchor.is<Conv, MatMul>() || !is_float(anchor.type.dtype)) return nullptr;
  const Node& weights = graph.operand(anchor, 1);
  if (!weights.is<Constant>() || (anchor.is<MatMul>() && weights.type.rank() != 2)) return nullptr;
  return weights.as<Constant>()->weight;
}

bool is_large(const Weight& weight) {
  constexpr int64_t kLargestCopied = int64_t{1} << 14U;
  return element_count(weight.shape) > kLargestCopied;
}

ChannelAxes channel_axes(const Node& anchor) {
  return anchor.is<Conv>() ? ChannelAxes{1, 0} : ChannelAxes{anchor.type.rank() - 1, 1};
}

bool is_per_channel(const Node& node, const Node& anchor) {
  const Dims& shape = node.type.shape;
  if (!node.is<Constant>() || shape.size() != anchor.type.shape.size()) return false;
  const int64_t axis = channel_axes(anchor).result;
  return product(shape) == shape[axis] &&
         (shape[axis] == 1 || shape[axis] == anchor.type.shape[axis]);
}

Biased through_bias(const Graph& graph, const Uses& uses, const Node& anchor, NodeId id) {
  if (!uses.single(id)) return {id};
  const NodeId reader = uses.consumers(id)[0];
  const Node& sum = graph[reader];
  if (!sum.is(Fn::add) || sum.type != anchor.type) return {id};
  const Node& bias = graph.operand(sum, sum.inputs[0] == id ? 1 : 0);
  const bool found = is_per_channel(bias, anchor) && bias.type.dtype == anchor.type.dtype &&
                     product(bias.type.shape) == anchor.type.shape[channel_axes(anchor).result];
  return found ? Biased{reader, bias.as<Constant>()->weight} : Biased{id};
}

Value plus_bias(Value y, Value bias, int64_t axis) {
  if (fits(largest_magnitude(constant_of(bias).value()), y.dtype())) bias = cast(bias, y.dtype());
  return y + along_axis(bias, axis, y.rank());
}

double largest_magnitude(const Tensor& tensor) {
  // Without their signs, floats are ordered as their bits are. Separate lanes let it vectorize.
  constexpr std::int32_t kInfinity = 0x7F800000;
  constexpr int64_t kLanes = 64;
  const auto finite_bits = [](float value) {
    const auto bits = std::bit_cast<std::int32_t>(std::abs(value));
    return bits < kInfinity ? bits : 0;
  };
  const Tensor reals = tensor.converted(DType::float32);
  const float* values = reals.data<float>();
  const float* end = values + reals.size();
  std::array<std::int32_t, kLanes> largest{};
  for (; end - values >= kLanes; values += kLanes) {
    for (int64_t i = 0; i < kLanes; ++i) largest[i] = std::max(largest[i], finite_bits(values[i]));
  }
  for (; values != end; ++values) largest[0] = std::max(largest[0], finite_bits(*values));
  return std::bit_cast<float>(std::ranges::max(largest));
}

bool fits(double magnitude, DType dtype) {
  return std::isfinite(make_scalar(magnitude, dtype).real);
}

}  // namespace burnish::passes
