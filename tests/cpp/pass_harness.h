// Lets a test show a graph before and after a pass.
#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "ir/graph.h"

namespace burnish::passes {

using Pass = std::function<ir::Graph(const ir::Graph&)>;

/// The text of a graph, in an order that depends only on its structure.
std::string graph(std::string_view text);

/// The same for what the pass makes of it. The test fails unless both graphs give the same results
/// on random inputs, within `tolerance`.
std::string after(const Pass& pass, std::string_view text, double tolerance = 1e-6);

/// Whether the pass leaves the graph as it is.
bool keeps(const Pass& pass, std::string_view text);

/// `text` with the first `from` replaced.
std::string with(std::string text, std::string_view from, std::string_view to);

}  // namespace burnish::passes
