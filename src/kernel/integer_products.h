#pragma once

#include "ir/graph.h"

namespace burnish::kernel {

/// Turns int32 products of small integers into float32 ones, which have fast kernels. Each covers
/// so little of the depth that all of its partial sums are exact. This must follow the choice of
/// precision, which would narrow them.
ir::Graph float_integer_products(const ir::Graph& graph);

}  // namespace burnish::kernel
