// The order of each value's axes in memory. Logical axes never change.
#pragma once

#include <vector>

#include "ir/graph.h"

namespace burnish::kernel {

/// For each node, its axes from the slowest to the fastest, should it be stored. Channels-last
/// starts at the convolutions and spreads forward; a Stage's demand spreads one step back.
std::vector<Shape> choose_axis_orders(const ir::Graph& graph, const ir::Uses& uses);

Dims strides_in_order(const Dims& shape, const Shape& order);

}  // namespace burnish::kernel
