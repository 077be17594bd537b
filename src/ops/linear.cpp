// Matrix products, and the operators with a sliding window.
#include "ops/onnx_node.h"

namespace burnish::ops {
namespace {

using Kind = ir::Constraint::Kind;

Value gemm(const OnnxNode& node) {
  const auto operand = [&](size_t index, std::string_view transposed) {
    const Value x = node.input(index);
    const bool any_rank = index == 0 && node.opset() >= 29;
    if (x.rank() != 2 && !any_rank)
      fail("input {} is {}, not a matrix", index, to_string(x.shape()));
    return node.flag(transposed) && x.rank() > 1 ? swap_last_axes(x) : x;
  };
  const Value y = matmul(operand(0, "transA"), operand(1, "transB")) * node.real("alpha", 1);
  const double beta = node.real("beta", 1);
  return node.has_input(2) && beta != 0 ? y + broadcast(node.input(2) * beta, y.shape()) : y;
}

ir::Sliding read_sliding(const OnnxNode& node, const Shape& size) {
  const Value x = node.input(0);
  const size_t rank = size.size();
  ir::Sliding sliding{size, node.integers("strides", Shape(rank, 1)),
                      node.integers("dilations", Shape(rank, 1)), Dims(rank, 0), Dims(rank, 0)};
  const Shape pads = node.integers("pads", Shape(2 * rank, 0));
  if (x.shape().size() != rank + 2 || sliding.step.size() != rank ||
      sliding.dilation.size() != rank || pads.size() != 2 * rank) {
    fail("its kernel, strides, dilations and pads do not all fit an input of shape {}",
         to_string(x.shape()));
  }
  const std::string mode = node.text("auto_pad", "NOTSET");
  for (size_t i = 0; i < rank; ++i) {
    const Dim input = x.shape()[i + 2];
    const Dim step = sliding.step[i];
    if (mode == "SAME_UPPER" || mode == "SAME_LOWER") {
      const Dim reach = Dim(sliding.dilation[i]) * (size[i] - 1) + 1;
      const Dim total = max((ceil_div(input, step) - 1) * step + reach - input, 0);
      sliding.before[i] = mode == "SAME_UPPER" ? total / 2 : total - total / 2;
      sliding.after[i] = total - sliding.before[i];
    } else if (mode != "VALID") {
      sliding.before[i] = pads[i];
      sliding.after[i] = pads[i + rank];
      if (pads[i] < 0 || pads[i + rank] < 0) fail("a pad is negative");
    }
  }
  return sliding;
}

Value require_output(Value y) {
  for (int64_t i = 2; i < y.rank(); ++i) y.builder->require(Kind::at_most, 1, y.shape()[i]);
  return y;
}

Value convolution(const OnnxNode& node) {
  Value x = node.input(0);
  const Value w = node.input(1);
  if (w.rank() < 3) fail("its weight has the shape {}, with no spatial axis", to_string(w.shape()));
  Shape size;
  for (int64_t i = 2; i < w.rank(); ++i) size.push_back(w.shape()[i].value());
  const ir::Conv op{read_sliding(node, size), node.integer("group", 1)};
  if (Dims shape = x.shape(); !shape[1].is_constant()) {
    shape[1] = w.shape()[1] * op.groups;
    x = reshape(x, shape);
  }
  const Value y = require_output(node.builder().emit(op, {x, w}));
  return node.has_input(2) ? y + along_axis(node.input(2), 1, y.rank()) : y;
}

Value pool(const OnnxNode& node, Reduction kind) {
  Value x = node.input(0);
  ir::Sliding sliding = read_sliding(node, node.attribute<Shape>("kernel_shape"));
  const size_t rank = sliding.rank();
  // Rounding up adds padding that is never counted, and no window may start inside the padding.
  Dims extra(rank, 0);
  for (size_t i = 0; i < rank && node.flag("ceil_mode"); ++i) {
    const Dim input = x.shape()[i + 2];
    const Dim reach = Dim(sliding.dilation[i]) * (sliding.size[i] - 1) + 1;
    extra[i] = min(sliding.step[i] - 1, max(reach - 1 - sliding.after[i], 0));
    if (input.is_constant() &&
        (input + sliding.before[i] + sliding.after[i] - reach) % sliding.step[i] == 0) {
      extra[i] = 0;
    }
  }
  if (kind == Reduction::mean && node.flag("count_include_pad")) {
    const auto with_leading = [](Dims amounts) {
      amounts.insert(amounts.begin(), 2, 0);
      return amounts;
    };
    x = pad_with_zeros(x, with_leading(sliding.before), with_leading(sliding.after));
    sliding.before = sliding.after = Dims(rank, 0);
  }
  for (size_t i = 0; i < rank; ++i) sliding.after[i] = sliding.after[i] + extra[i];
  return require_output(node.builder().emit(ir::Pool{kind, sliding}, {x}));
}

}  // namespace

OperatorTable linear_operators() {
  return {
      {"AveragePool", [](const OnnxNode& node) { return pool(node, Reduction::mean); }},
      {"Conv", convolution},
      {"Gemm", gemm},
      {"MatMul", [](const OnnxNode& node) { return matmul(node.input(0), node.input(1)); }},
      {"MaxPool", [](const OnnxNode& node) { return pool(node, Reduction::max); }},
  };
}

}  // namespace burnish::ops
