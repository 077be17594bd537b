// The attributes that convolutions and pools share.
#pragma once

#include "ops/onnx_node.h"

namespace burnish::ops {

/// The node's strides, dilations and pads, for a window of that size over [n, c, spatial].
ir::Sliding read_sliding(const OnnxNode& node, const Dims& input, const Shape& size);

/// Makes it a constraint that the window fits at least once.
Value require_positions(Value y);

/// Convolves with the node's attributes, and adds no bias.
Value convolve(const OnnxNode& node, Value x, Value w);

}  // namespace burnish::ops
