// Operators that stand for a few standard ones: the gated activations, and the activations, norms
// and products that ONNX Runtime's optimizers write.
#include <array>

#include "ops/attend.h"
#include "ops/compose.h"

namespace burnish::ops {
namespace {

using ir::map;

Value gelu(Value x, const std::string& approximation = "none") {
  return apply_operator("Gelu", {x}, {{"approximate", approximation}});
}

Value swish(Value x, double alpha) { return x * map(Fn::sigmoid, {x * alpha}); }

Value gated(Value activation, Value linear) {
  return cast(activation * with_shape(linear, activation.shape(), "B"), linear.dtype());
}

Value geglu(const OnnxNode& node) {
  const std::string approximation = node.text("approximate", "none");
  if (approximation != "none" && approximation != "tanh")
    fail("\"approximate\" is \"{}\", but must be none or tanh", approximation);
  return gated(gelu(widen(node.input(0)), approximation), node.input(1));
}

Value swiglu(const OnnxNode& node) {
  return gated(swish(widen(node.input(0)), node.real("alpha", 1)), node.input(1));
}

/// An input that holds one value for each position on the last axis of `x`.
Value per_feature(const OnnxNode& node, size_t index, Value x) {
  if (x.rank() == 0) fail("its input is a scalar");
  return with_shape(node.input(index), {x.shape().back()}, fmt::format("input {}", index));
}

Value biased(const OnnxNode& node) {
  const Value x = node.input(0);
  return node.has_input(1) ? x + per_feature(node, 1, x) : x;
}

Importer biased_gelu(const char* approximation, size_t inputs) {
  return [approximation, inputs](const OnnxNode& node) {
    accept_only(node, {}, inputs);
    return gelu(biased(node), approximation);
  };
}

Value quick_gelu(const OnnxNode& node) {
  accept_only(node, {"alpha"}, 1);
  return swish(node.input(0), node.real("alpha", 1.702F));
}

Value bias_split_gelu(const OnnxNode& node) {
  accept_only(node, {}, 2);
  const Value x = biased(node);
  const int64_t axis = normalize_axis(-1, x.rank());
  const Dim half = x.shape()[axis] / 2;
  node.builder().require(ir::Constraint::Kind::equal, half * 2, x.shape()[axis]);
  return slice(x, axis, 0, half) * gelu(slice(x, axis, half, half));
}

/// The mean, and one over the standard deviation or the root mean square.
std::array<Value, 2> statistics(Value x, const Shape& axes, double epsilon, bool center) {
  const Value wide = widen(x);
  const Value mean = reduce(Reduction::mean, wide, axes);
  const Value deviation = center ? wide - mean : wide;
  const Value variance = reduce(Reduction::mean, deviation * deviation, axes);
  return {cast(center ? mean : broadcast(literal(mean, 0), mean.shape()), DType::float32),
          cast(map(Fn::rsqrt, {variance + epsilon}), DType::float32)};
}

Outputs simplified_layer_norm(const OnnxNode& node) {
  accept_only(node, {"axis", "epsilon", "stash_type"}, 2);
  const Value x = node.input(0);
  const Value scale = node.input(1);
  const Shape axes = ir::axis_range(node.axis(-1, x.rank()), x.rank());
  const double epsilon = node.real("epsilon", 1e-5F);
  const Value unit = node.builder().emit(ir::Norm{axes, epsilon, false}, {x});
  Values outputs{map(Fn::mul, scale.dtype(), {unit, broadcast(scale, x.shape())})};
  if (node.has_output(1)) {
    outputs.push_back(
        cast(statistics(x, axes, epsilon, false)[1], require_dtype(node.integer("stash_type", 1))));
  }
  return outputs;
}

constexpr double kFusedEpsilon = 1e-12F;

/// The sum that these norms begin with can overflow a 16-bit float, so it comes in float32.
Value normalize_sum(const OnnxNode& node, Value sum, size_t gamma, bool center) {
  const ir::Norm norm{
      {normalize_axis(-1, sum.rank())}, node.real("epsilon", kFusedEpsilon), center};
  Value y = node.builder().emit(norm, {sum}) * per_feature(node, gamma, sum);
  if (center && node.has_input(gamma + 1)) y = y + per_feature(node, gamma + 1, sum);
  return y;
}

Importer skip_layer_norm(bool center) {
  return [center](const OnnxNode& node) {
    const size_t bias = center ? 4 : 3;
    accept_only(node, {"epsilon"}, bias + 1);
    const Value x = node.input(0);
    Value sum = widen(x);
    if (node.has_input(bias)) sum = sum + per_feature(node, bias, x);
    sum = sum + broadcast(node.input(1), x.shape());
    const Value y = cast(normalize_sum(node, sum, 2, center), x.dtype());
    const auto [mean, inverse] =
        statistics(sum, {x.rank() - 1}, node.real("epsilon", kFusedEpsilon), center);
    return Values{y, mean, inverse, cast(sum, x.dtype())};
  };
}

Outputs embed_layer_norm(const OnnxNode& node) {
  accept_only(node, {"epsilon", "mask_index_type"}, 9);
  ir::Builder& builder = node.builder();
  const Value ids = node.input(0);
  if (ids.rank() != 2) fail("its ids are {}, not [batch, length]", to_string(ids.shape()));
  const Value words = look_up(node.input(2), ids);
  Value sum = widen(words);
  const auto add = [&](Value rows) { sum = sum + broadcast(rows, words.shape()); };
  if (node.has_input(8)) {
    add(look_up(node.input(3), node.input(8)));
  } else {
    const Value table = node.input(3);
    builder.require(ir::Constraint::Kind::at_most, ids.shape()[1],
                    table.shape()[normalize_axis(-2, table.rank())]);
    add(slice(table, 0, 0, ids.shape()[1]));
  }
  if (node.has_input(1) != node.has_input(4)) fail("it needs both segment ids and their table");
  if (node.has_input(1))
    add(look_up(node.input(4), with_shape(node.input(1), ids.shape(), "segment_ids")));

  Value lengths = broadcast(builder.scalar(0, DType::int32), {ids.shape()[0]});
  if (node.has_input(7)) {
    const Value mask = with_shape(node.input(7), ids.shape(), "the mask");
    const Value ones = cast(map(Fn::equal, {mask, literal(mask, 1)}), DType::int32);
    lengths = reshape(reduce(Reduction::sum, ones, {1}), {ids.shape()[0]});
  }
  return Values{cast(normalize_sum(node, sum, 5, true), words.dtype()), lengths,
                cast(sum, words.dtype())};
}

Value fused_matmul(const OnnxNode& node) {
  accept_only(node, {"alpha", "transA", "transB", "transBatchA", "transBatchB"}, 2);
  const auto operand = [&](size_t index, std::string_view matrix, std::string_view batch) {
    Value x = node.input(index);
    if (node.flag(batch)) {
      if (x.rank() < 3) fail("\"{}\" needs rank 3 or more, not {}", batch, x.rank());
      Shape perm = ir::axis_range(1, x.rank());
      perm.insert(perm.end() - 1, 0);
      x = transpose(x, perm);
    }
    return node.flag(matrix) && x.rank() > 1 ? swap_last_axes(x) : x;
  };
  const Value a = operand(0, "transA", "transBatchA");
  const Value b = operand(1, "transB", "transBatchB");
  return matmul(a, b) * node.real("alpha", 1);
}

Value fused_gemm(const OnnxNode& node) {
  accept_only(node,
              {"alpha", "beta", "transA", "transB", "activation", "activation_alpha",
               "activation_beta", "activation_gamma"},
              3);
  constexpr std::string_view kPrefix = "activation_";
  onnx::Attributes own;
  onnx::Attributes parameters;
  for (const auto& [name, value] : node.proto().attributes) {
    if (name.starts_with(kPrefix)) {
      parameters[name.substr(kPrefix.size())] = value;
    } else {
      own[name] = value;
    }
  }
  Values inputs{node.input(0), node.input(1)};
  if (node.has_input(2)) inputs.push_back(node.input(2));
  const Value y = apply_operator("Gemm", inputs, own);
  const std::string activation = node.text("activation", "");
  if (activation.empty()) return y;
  for (const std::string_view known : {"Elu", "HardSigmoid", "LeakyRelu", "Relu", "Selu", "Sigmoid",
                                       "Softplus", "Softsign", "Tanh", "ThresholdedRelu"}) {
    if (activation == known) return apply_operator(known, {y}, parameters);
  }
  fail<UnsupportedError>("its activation \"{}\" is not implemented", activation);
}

}  // namespace

OperatorTable fused_layers_operators() {
  return {
      {"GeGLU", geglu},
      {"SimplifiedLayerNormalization", simplified_layer_norm},
      {"SwiGLU", swiglu},
      {"com.microsoft.BiasGelu", biased_gelu("none", 2)},
      {"com.microsoft.BiasSplitGelu", bias_split_gelu},
      {"com.microsoft.EmbedLayerNormalization", embed_layer_norm},
      {"com.microsoft.FastGelu", biased_gelu("tanh", 2)},
      {"com.microsoft.FusedGemm", fused_gemm},
      {"com.microsoft.FusedMatMul", fused_matmul},
      {"com.microsoft.Gelu", biased_gelu("none", 1)},
      {"com.microsoft.QuickGelu", quick_gelu},
      {"com.microsoft.SkipLayerNormalization", skip_layer_norm(true)},
      {"com.microsoft.SkipSimplifiedLayerNormalization", skip_layer_norm(false)},
  };
}

}  // namespace burnish::ops
