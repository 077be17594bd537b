// The symbols that nodes set and use, and the graphs that lie inside nodes.
#pragma once

#include <functional>

#include "ir/graph.h"

namespace burnish::ir {

/// The symbols that a node sets for the nodes after it.
Dims symbols_set(const Node& node);
/// The symbols that a node or its bodies mention and do not set themselves.
Dims symbols_used(const Node& node);
Dims symbols_used(const Constraint& constraint);
/// Every symbol that data sets, in the graph and in its bodies.
Dims data_symbols(const Graph& graph);

/// Throws InputError unless an If, Loop, Custom or Result fits its operands and bodies.
void check_control(const Graph& graph, const Node& node);

/// Applies a pass to every body, the innermost first, and then to the graph itself.
Graph everywhere(Graph graph, const std::function<Graph(Graph)>& pass);

}  // namespace burnish::ir
