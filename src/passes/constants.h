// What the passes ask about constant operands.
#pragma once

#include <optional>

#include "ir/graph.h"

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

/// The greatest absolute value among the finite elements, which are read as float32.
double largest_magnitude(const Tensor& tensor);

/// Whether a number of that magnitude stays finite in `dtype`.
bool fits(double magnitude, DType dtype);

}  // namespace burnish::passes
