// The normalizations.
#include "ops/onnx_node.h"

namespace burnish::ops {
namespace {

using ir::map;

Value normalize(const OnnxNode& node, Value x, const Shape& axes, bool center = true) {
  return node.builder().emit(ir::Norm{axes, node.real("epsilon", 1e-5F), center}, {x});
}

Outputs layer_norm(const OnnxNode& node) {
  const Value x = node.input(0);
  const Shape axes = ir::axis_range(node.axis(-1, x.rank()), x.rank());
  Value y = normalize(node, x, axes) * node.input(1);
  if (node.has_input(2)) y = y + node.input(2);
  if (node.output_count() == 1) return y;
  const Value wide = cast(x, DType::float32);
  const Value mean = reduce(Reduction::mean, wide, axes);
  const Value variance = reduce(Reduction::mean, (wide - mean) * (wide - mean), axes);
  return Values{y, mean, map(Fn::rsqrt, {variance + node.real("epsilon", 1e-5F)})};
}

Value rms_norm(const OnnxNode& node) {
  const Value x = node.input(0);
  const Shape axes = ir::axis_range(node.axis(-1, x.rank()), x.rank());
  return cast(normalize(node, x, axes, false), node.input(1).dtype()) * node.input(1);
}

Value scale_and_shift(Value x, Value scale, Value shift) {
  return x * along_axis(scale, 1, x.rank()) + along_axis(shift, 1, x.rank());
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
  grouped[1] = channels / groups;
  grouped.insert(grouped.begin() + 1, groups);
  const Value y = normalize(node, reshape(x, grouped), ir::axis_range(2, x.rank() + 1));
  // Before opset 21 there is one scale for each group, and since then one for each channel.
  if (node.opset() < 21)
    return reshape(scale_and_shift(y, node.input(1), node.input(2)), x.shape());
  return scale_and_shift(reshape(y, x.shape()), node.input(1), node.input(2));
}

Value batch_norm(const OnnxNode& node) {
  if (node.flag("training_mode")) {
    fail<UnsupportedError>("it is in training mode; call model.eval() before exporting");
  }
  const Value x = node.input(0);
  const auto statistic = [&](size_t index) {
    return cast(node.input(index), compute_type(x.dtype()));
  };
  const Value scale = statistic(1) / map(Fn::sqrt, {statistic(4) + node.real("epsilon", 1e-5F)});
  const Value shift = statistic(2) - statistic(3) * scale;
  if (x.rank() == 1 || !node.flag("spatial", true)) return x * scale + shift;
  return scale_and_shift(x, scale, shift);
}

}  // namespace

OperatorTable normalization_operators() {
  return {
      {"BatchNormalization", batch_norm},
      {"GroupNormalization", group_norm},
      {"InstanceNormalization", instance_norm},
      {"LayerNormalization", layer_norm},
      {"RMSNormalization", rms_norm},
  };
}

}  // namespace burnish::ops
