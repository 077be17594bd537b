#include <algorithm>
#include <set>

#include "core/narrow.h"
#include "core/tensor.h"
#include "ir/functions.h"
#include "ir/origin.h"
#include "ir/rewrite.h"
#include "kernel/coded_products.h"
#include "kernel/prepare.h"

namespace burnish::kernel {
namespace {

using ir::Fn;
using ir::Node;
using ir::NodeId;
using ir::Rewriter;
using ir::Value;

/// A scale or zero point with an element for each position of `shape`, or one to broadcast.
Value spread(Value given, int64_t axis, int64_t block, const Dims& shape) {
  given = cast(given, DType::float32);
  if (block == 1 || given.shape()[axis] == 1) return given;
  Dims split = given.shape();
  split.insert(split.begin() + axis + 1, 1);
  const Value blocks = reshape(given, split);
  split[axis + 1] = block;
  Dims whole = given.shape();
  whole[axis] = whole[axis] * block;
  return slice(reshape(broadcast(blocks, split), whole), axis, 0, shape[axis]);
}

/// The same for a zero point. Beside a scale for each channel it often has just one value.
Value spread_zero(Value given, int64_t axis, int64_t block, const Dims& shape) {
  const std::optional<Scalar> value = ir::uniform_value(given.node());
  if (!value) return spread(given, axis, block, shape);
  return given.builder->constant(filled(DType::float32, Shape(shape.size(), 1),
                                        cast_scalar(*value, given.dtype(), DType::float32)));
}

/// The operand of a Quantize or Dequantize, if it is one constant number. An absent one is 0.
std::optional<double> number(const ir::Graph& graph, const Node& node, size_t index) {
  if (index >= node.inputs.size()) return 0;
  const Node& operand = graph.operand(node, index);
  const std::optional<Scalar> value =
      product(operand.type.shape) == 1 ? ir::uniform_value(operand) : std::nullopt;
  if (!value) return std::nullopt;
  return cast_scalar(*value, operand.type.dtype, DType::float64).real;
}

bool has_modest_reciprocal(Value scale) {
  const std::optional<Tensor> values = constant_of(scale);
  return values && std::all_of(values->data<float>(), values->data<float>() + values->size(),
                               [](float value) { return value > 0x1p-100F && value < 0x1p100F; });
}

class Lowering {
 public:
  Lowering(const ir::Graph& graph, const Target& target)
      : graph_(graph), target_(target), uses_(graph), rounded_(graph.nodes.size()) {
    for (NodeId id = 0; id < graph.nodes.size(); ++id) {
      const Node& node = graph[id];
      rounded_[id] = node.is_anchor() || node.is<ir::Norm, ir::Softmax>() ||
                     std::ranges::any_of(node.inputs, [&](NodeId each) { return rounded_[each]; });
    }
  }

  std::optional<Value> replace(Rewriter& rewriter, NodeId id) {
    const Node& node = graph_[id];
    if (node.is<ir::Quantize>()) return quantized(rewriter, id, node.inputs[0]);
    if (node.is<ir::Dequantize>()) return dequantized(rewriter, node);
    if (node.is<ir::MatMul, ir::Conv>()) return multiplied(rewriter, id);
    return node.is(Fn::add) ? with_one_shift(rewriter, node) : std::nullopt;
  }

 private:
  /// Whether these codes change their signedness, as that makes their zero point 0.
  bool flips(NodeId id) const {
    const Node& node = graph_[id];
    if (!node.is<ir::Quantize>() || uses_.is_output(id)) return false;
    const std::optional<double> zero = number(graph_, node, 2);
    const auto undoes = [&](NodeId reader) {
      return graph_[reader].is<ir::Dequantize>() && number(graph_, graph_[reader], 2) == zero;
    };
    return ((node.type.dtype == DType::int8 && zero == -128) ||
            (node.type.dtype == DType::uint8 && zero == 128)) &&
           std::ranges::all_of(uses_.consumers(id), undoes);
  }

  /// Applies the Quantize `id` to `source`, which is its operand or a part of that.
  Value quantized(Rewriter& rewriter, NodeId id, NodeId source) const {
    const Node& node = graph_[id];
    const Node& given = graph_[source];
    // The parts' own kernels then write codes, straight into their places.
    if (given.is<ir::Concat, ir::Reshape, ir::Transpose>() && uses_.single(source) &&
        product(graph_.operand(node, 1).type.shape) == 1) {
      ir::Values parts;
      for (const NodeId part : given.inputs) parts.push_back(quantized(rewriter, id, part));
      return rewriter.builder().emit(given.op, parts);
    }
    const ir::Quantize& op = *node.as<ir::Quantize>();
    const auto parameter = [&](size_t index) {
      const Value value = rewriter[node.inputs[index]];
      if (product(value.shape()) != 1)
        return (index == 1 ? spread : spread_zero)(value, op.axis, op.block, node.type.shape);
      return reshape(cast(value, DType::float32), Dims(given.type.rank(), 1));
    };
    const bool flipped = flips(id);
    const bool shifts = node.inputs.size() > 2 && !flipped;
    const DType dtype = !flipped ? op.dtype : op.dtype == DType::int8 ? DType::uint8 : DType::int8;
    const Value scale = parameter(1);
    Value x = rewriter[source];
    // A value that was summed has no exact last bit, so the cheaper form rounds it no worse.
    if (rounded_[source] && has_modest_reciprocal(scale)) {
      x = map(Fn::mul, DType::float32, {x, as_parameter(literal(scale, 1) / scale)});
    } else {
      x = map(Fn::div, DType::float32, {x, as_parameter(scale)});
      if (shifts && !is_narrow_float(dtype)) x = map(Fn::round, {x});
    }
    if (shifts) x = x + as_parameter(parameter(2));
    if (is_code(dtype)) return map(Fn::saturate, dtype, {x});
    return cast(clamp(map(Fn::round, {x}), finite_range(dtype).low, finite_range(dtype).high),
                dtype);
  }

  Value dequantized(Rewriter& rewriter, const Node& node) const {
    const ir::Dequantize& op = *node.as<ir::Dequantize>();
    if (const std::optional<ir::CodedWeight> weight = coded_weight(graph_, node))
      return rewriter.builder().constant(ir::folded_weight(op, weight->operands()));
    const auto parameter = [&](size_t index) {
      return as_parameter((index == 1 ? spread : spread_zero)(rewriter[node.inputs[index]], op.axis,
                                                              op.block, node.type.shape));
    };
    Value x = cast(rewriter[node.inputs[0]], DType::float32);
    if (node.inputs.size() > 2 && !flips(node.inputs[0])) x = x - parameter(2);
    return map(Fn::mul, op.dtype, {x, parameter(1)});
  }

  std::optional<CodedActivation> coded_activation(Rewriter& rewriter, NodeId id) const {
    const Node& node = graph_[id];
    if (node.is<ir::Reshape, ir::Transpose, ir::Slice>()) {
      std::optional<CodedActivation> found = coded_activation(rewriter, node.inputs[0]);
      if (found) found->codes = rewriter.builder().emit(node.op, {found->codes});
      return found;
    }
    if (!node.is<ir::Dequantize>()) return std::nullopt;
    const DType dtype = graph_.operand(node, 0).type.dtype;
    const std::optional<double> scale = number(graph_, node, 1);
    const std::optional<double> zero = flips(node.inputs[0]) ? 0 : number(graph_, node, 2);
    if (!is_code(dtype) || !scale || !zero || (is_narrow_float(dtype) && zero != 0))
      return std::nullopt;
    return CodedActivation{rewriter[node.inputs[0]], static_cast<float>(*scale),
                           static_cast<int>(*zero)};
  }

  std::optional<Value> multiplied(Rewriter& rewriter, NodeId id) {
    const Node& node = graph_[id];
    const std::optional<ir::CodedWeight> weight = coded_weight(graph_, graph_.operand(node, 1));
    if (!weight) return std::nullopt;
    if (const std::optional<CodedActivation> x = coded_activation(rewriter, node.inputs[0])) {
      if (const std::optional<Value> y = multiply_codes(node, *x, *weight, target_)) {
        if (x->zero != 0 && y->node().is(Fn::add)) shifted_.insert(id);
        return y;
      }
    }
    return multiply_packed(node, rewriter[node.inputs[0]], *weight, target_);
  }

  /// Adds a bias to the constant that stands for a zero point.
  std::optional<Value> with_one_shift(Rewriter& rewriter, const Node& sum) const {
    for (const size_t side : {0, 1}) {
      const NodeId layer = sum.inputs[side];
      const Node& bias = graph_.operand(sum, 1 - side);
      if (!shifted_.contains(layer) || !uses_.single(layer) || !bias.is<ir::Constant>()) continue;
      const Value y = rewriter[layer];
      if (bias.type.shape != y.operand(1).shape()) continue;
      const Value shift = y.operand(1) + widen(rewriter[sum.inputs[1 - side]]);
      return map(Fn::add, sum.type.dtype, {y.operand(0), shift});
    }
    return std::nullopt;
  }

  const ir::Graph& graph_;
  const Target& target_;
  ir::Uses uses_;
  /// Whether the value follows from a sum whose order is the backend's choice.
  std::vector<bool> rounded_;
  std::set<NodeId> shifted_;
};

}  // namespace

ir::Graph lower_quantization(ir::Graph graph, const Target& target) {
  const auto is_coded = [](const Node& node) { return node.is<ir::Quantize, ir::Dequantize>(); };
  if (std::ranges::none_of(graph.nodes, is_coded)) return graph;
  Lowering lowering(graph, target);
  return fold_output_scales(Rewriter::run(
      graph, [&](Rewriter& rewriter, NodeId id) { return lowering.replace(rewriter, id); }));
}

}  // namespace burnish::kernel
