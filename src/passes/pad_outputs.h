#pragma once

#include <string>
#include <vector>

#include "core/reporter.h"
#include "ir/graph.h"

namespace burnish::passes {

/// Pads each named output with zeros to its bound, on the axes whose size depends on data, and adds
/// an output "NAME_count" with the true size of each such axis. Then it removes every ReadSize
/// whose readers can work on padded tensors instead, and warns if any is left.
ir::Graph pad_outputs(ir::Graph graph, const std::vector<std::string>& names,
                      const Reporter& reporter);

}  // namespace burnish::passes
