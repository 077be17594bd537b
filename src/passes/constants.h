// What the passes ask about constant operands.
#pragma once

#include <optional>

#include "ir/builder.h"

namespace burnish::passes {

/// The value of a float constant whose elements are all equal.
std::optional<double> uniform_real(const ir::Node& node);

struct ScalarOperand {
  ir::NodeId other = 0;
  double value = 0;
};

/// For a sum or product with a constant of one element: that number, and the other operand.
std::optional<ScalarOperand> scalar_operand(const ir::Graph& graph, const ir::Node& node);

/// For an ordinary convolution or a product with a constant matrix: the weights.
ir::WeightRef layer_weights(const ir::Graph& graph, const ir::Node& anchor);

/// Whether a changed copy of it would be a burden to an engine that borrows its weights.
bool is_large(const ir::Weight& weight);

/// Where such a layer's output channels lie.
struct ChannelAxes {
  int64_t result = 0;
  int64_t weight = 0;
};
ChannelAxes channel_axes(const ir::Node& anchor);

/// Whether `node` is a constant that varies along no other axis than the layer's channels.
bool is_per_channel(const ir::Node& node, const ir::Node& anchor);

/// A value in a layer's epilogue, and the bias that it holds, if any.
struct Biased {
  ir::NodeId last = 0;
  ir::WeightRef bias;
};
/// Goes on from `id` if all that reads it adds one number of the layer's type to each channel.
Biased through_bias(const ir::Graph& graph, const ir::Uses& uses, const ir::Node& anchor,
                    ir::NodeId id);

/// `y` plus a float32 constant for each position on `axis`. That is narrowed if it fits, as
/// libraries and merged layers want it.
ir::Value plus_bias(ir::Value y, ir::Value bias, int64_t axis);

/// The greatest absolute value among the finite elements, which are read as float32.
double largest_magnitude(const Tensor& tensor);

/// Whether a number of that magnitude stays finite in `dtype`.
bool fits(double magnitude, DType dtype);

}  // namespace burnish::passes
