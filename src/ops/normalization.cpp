// The normalizations, and the losses. Statistics and sums are kept in at least float32.
#include <algorithm>

#include "ops/attend.h"
#include "ops/compose.h"

namespace burnish::ops {
namespace {

using ir::map;

Value mean(Value x, const Shape& axes) { return reduce(Reduction::mean, widen(x), axes); }
double epsilon_of(const OnnxNode& node) { return node.real("epsilon", 1e-5F); }

Value variance(Value x, const Shape& axes) {
  const Value deviation = widen(x) - mean(x, axes);
  return mean(deviation * deviation, axes);
}

Value normalize(const OnnxNode& node, Value x, const Shape& axes, bool center = true) {
  return node.builder().emit(ir::Norm{axes, epsilon_of(node), center}, {x});
}

Outputs layer_norm(const OnnxNode& node) {
  const Value x = node.input(0);
  const Shape axes = ir::axis_range(node.axis(-1, x.rank()), x.rank());
  Value y = normalize(node, x, axes) * broadcast(node.input(1), x.shape());
  if (node.has_input(2)) y = y + broadcast(node.input(2), x.shape());
  if (node.output_count() == 1) return y;
  const DType stash = require_dtype(node.integer("stash_type", 1));
  return Values{y, cast(mean(x, axes), stash),
                cast(map(Fn::rsqrt, {variance(x, axes) + epsilon_of(node)}), stash)};
}

Value rms_norm(const OnnxNode& node) {
  Value x = node.input(0);
  const Value scale = broadcast(node.input(1), x.shape());
  if (x.dtype() != scale.dtype()) x = widen(x);
  const Shape axes = ir::axis_range(node.axis(-1, x.rank()), x.rank());
  return cast(normalize(node, x, axes, false), scale.dtype()) * scale;
}

Value per_channel(Value vector, Value x) {
  const Dim channels = x.shape()[normalize_axis(1, x.rank())];
  // The vector's own size is kept if it is a number, so that a constant stays one.
  const Value along = along_axis(vector, 1, x.rank());
  x.builder->require(ir::Constraint::Kind::equal, along.shape()[1], channels);
  return along.shape()[1].is_constant() ? along
                                        : along_axis(reshape(vector, {channels}), 1, x.rank());
}

Value scale_and_shift(Value x, Value scale, Value shift) {
  return x * per_channel(scale, x) + per_channel(shift, x);
}

Value instance_norm(const OnnxNode& node) {
  const Value x = node.input(0);
  return scale_and_shift(normalize(node, x, ir::axis_range(2, x.rank())), node.input(1),
                         node.input(2));
}

Value group_norm(const OnnxNode& node) {
  const Value x = node.input(0);
  const int64_t groups = node.attribute<int64_t>("num_groups");
  Dims grouped = x.shape();
  const Dim channels = grouped[normalize_axis(1, x.rank())];
  if (groups < 1 || (channels % groups).range().low > 0)
    fail("its {} channels do not divide into {} groups", to_string(channels), groups);
  grouped[1] = channels / groups;
  grouped.insert(grouped.begin() + 1, groups);
  const Value y = normalize(node, reshape(x, grouped), ir::axis_range(2, x.rank() + 1));
  // Before opset 21 there is one scale for each group, and since then one for each channel.
  if (node.opset() < 21)
    return reshape(scale_and_shift(y, node.input(1), node.input(2)), x.shape());
  return scale_and_shift(reshape(y, x.shape()), node.input(1), node.input(2));
}

/// Normalizes by the batch's own statistics, and gives the running ones after this step.
Outputs batch_norm_in_training(const OnnxNode& node) {
  if (!node.flag("spatial", true))
    fail<UnsupportedError>("spatial=0 is not implemented in training mode");
  const Value x = node.input(0).rank() == 1 ? along_axis(node.input(0), 0, 2) : node.input(0);
  Shape axes = ir::axis_range(2, x.rank());
  axes.insert(axes.begin(), 0);
  const Value y = scale_and_shift(normalize(node, x, axes), node.input(1), node.input(2));
  const double momentum = node.real("momentum", 0.9F);
  const auto running = [&](Value before, Value now) {
    return cast(widen(before) * momentum + reshape(now, before.shape()) * (1 - momentum),
                before.dtype());
  };
  return Values{reshape(y, node.input(0).shape()), running(node.input(3), mean(x, axes)),
                running(node.input(4), variance(x, axes))};
}

Outputs batch_norm(const OnnxNode& node) {
  // Before opset 14, asking for statistics is what selects training.
  const bool wants_statistics = node.has_output(1) && !node.flag("is_test");
  if (node.opset() < 14 ? wants_statistics : node.flag("training_mode"))
    return batch_norm_in_training(node);
  const Value x = node.input(0);
  const auto statistic = [&](size_t index) {
    return cast(node.input(index), compute_type(x.dtype()));
  };
  const Value scale = statistic(1) / map(Fn::sqrt, {statistic(4) + epsilon_of(node)});
  const Value shift = statistic(2) - statistic(3) * scale;
  if (x.rank() == 1 || !node.flag("spatial", true)) return x * scale + shift;
  return scale_and_shift(x, scale, shift);
}

Value lp_norm(const OnnxNode& node) {
  const int64_t p = node.integer("p", 2);
  if (p != 1 && p != 2) fail("\"p\" is {}, but must be 1 or 2", p);
  const Value x = widen(node.input(0));
  const Shape axes{node.axis(-1, x.rank())};
  const auto divide = [](Value a, Value b) {
    return a / select(map(Fn::equal, {b, literal(b, 0)}), literal(b, 1), b);
  };
  // Scaled to at most 1, the squares neither overflow nor all vanish.
  const Value largest = reduce(Reduction::max, map(Fn::abs, {x}), axes);
  const Value scaled =
      divide(x, select(less(largest, literal(x, INFINITY)), largest, literal(x, 1)));
  const Value total =
      reduce(Reduction::sum, p == 1 ? map(Fn::abs, {scaled}) : scaled * scaled, axes);
  return cast(divide(scaled, p == 1 ? total : map(Fn::sqrt, {total})), node.input(0).dtype());
}

Value mean_variance_norm(const OnnxNode& node) {
  const Value x = node.input(0);
  Shape axes = node.integers("axes", {0, 2, 3});
  for (int64_t& axis : axes) axis = normalize_axis(axis, x.rank());
  std::ranges::sort(axes);
  axes.erase(std::unique(axes.begin(), axes.end()), axes.end());
  if (axes.empty()) axes = ir::axis_range(0, x.rank());
  const Value spread = map(Fn::sqrt, {variance(x, axes)}) + node.real("epsilon", 1e-9F);
  return cast((widen(x) - mean(x, axes)) / spread, x.dtype());
}

/// The loss of log-probabilities [n, classes, ...] for the node's labels and weights.
Value loss(const OnnxNode& node, Value log_probabilities) {
  ir::Builder& builder = node.builder();
  Dims shape = log_probabilities.shape();
  const Dim classes = shape[normalize_axis(1, log_probabilities.rank())];
  shape.erase(shape.begin() + 1);
  const Value labels = cast(with_shape(node.input(1), shape, "the labels"), DType::int64);
  const auto position = [&](int64_t axis) {
    return broadcast(along_axis(iota(builder, shape[axis]), axis, labels.rank()), shape);
  };
  Values operands{log_probabilities, position(0), labels};
  for (int64_t axis = 1; axis < labels.rank(); ++axis) operands.push_back(position(axis));
  const Value picked = widen(builder.emit(ir::Gather{0}, operands));

  Value weights = broadcast(literal(picked, 1), shape);
  if (node.has_input(2)) {
    const Value table = with_shape(node.input(2), {classes}, "the weight");
    weights = widen(builder.emit(ir::Gather{0}, {table, labels}));
  }
  Value losses = map(Fn::neg, {picked}) * weights;
  if (node.has("ignore_index")) {
    // Selected, since a product with 0 would keep the infinity of an impossible class.
    const Value ignored =
        map(Fn::equal, {labels, size_value(labels, node.integer("ignore_index", 0))});
    weights = select(ignored, literal(picked, 0), weights);
    losses = select(ignored, literal(picked, 0), losses);
  }
  const auto total = [&](Value x) {
    return reshape(reduce(Reduction::sum, x, ir::axis_range(0, x.rank())), {});
  };
  const std::string reduction = node.text("reduction", "mean");
  if (reduction == "none") return losses;
  if (reduction == "sum") return total(losses);
  if (reduction != "mean")
    fail("\"reduction\" is \"{}\", but must be none, sum or mean", reduction);
  return total(losses) / total(weights);
}

Value negative_log_likelihood(const OnnxNode& node) {
  return cast(loss(node, node.input(0)), node.input(0).dtype());
}

Outputs softmax_cross_entropy(const OnnxNode& node) {
  const Value x = node.input(0);
  const Value logs = apply_operator("LogSoftmax", {widen(x)}, {{"axis", int64_t{1}}});
  return Values{cast(loss(node, logs), x.dtype()), cast(logs, x.dtype())};
}

}  // namespace

OperatorTable normalization_operators() {
  return {
      {"BatchNormalization", batch_norm},
      {"GroupNormalization", group_norm},
      {"InstanceNormalization", instance_norm},
      {"LayerNormalization", layer_norm},
      {"LpNormalization", lp_norm},
      {"MeanVarianceNormalization", mean_variance_norm},
      {"NegativeLogLikelihoodLoss", negative_log_likelihood},
      {"RMSNormalization", rms_norm},
      {"SoftmaxCrossEntropyLoss", softmax_cross_entropy},
  };
}

}  // namespace burnish::ops
