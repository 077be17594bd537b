// A plain evaluator that computes in double and rounds each node's result to its type. It folds
// constants, and it is the oracle that the backends are tested against.
#pragma once

#include <vector>

#include "ir/graph.h"

namespace burnish::ir {

Tensor evaluate(const Op& op, const Type& type, const std::vector<Tensor>& operands,
                const Sizes& sizes = {});

/// Takes and gives tensors in the order of the graph's ports.
std::vector<Tensor> evaluate(const Graph& graph, const std::vector<Tensor>& inputs);

}  // namespace burnish::ir
