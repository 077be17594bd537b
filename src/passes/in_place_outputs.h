#pragma once

#include <map>
#include <string>

#include "ir/graph.h"

namespace burnish::passes {

/// Marks each output named in `inputs_by_output` as overwriting that input, and gives it the
/// input's type. It follows the assignment of precision, and undoes any conversion of a whole cache
/// that a scatter or an attention can do without.
ir::Graph mark_in_place_outputs(ir::Graph graph,
                                const std::map<std::string, std::string>& inputs_by_output);

}  // namespace burnish::passes
