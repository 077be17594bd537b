// Which of the model's tensors a program leaves in memory.
#pragma once

#include <optional>
#include <vector>

#include "kernel/step_builder.h"

namespace burnish::kernel {

/// `views` has the memory of each node that is stored.
std::vector<Tap> find_taps(const ir::Graph& graph, const std::vector<std::optional<View>>& views,
                           const std::vector<Buffer>& buffers);

}  // namespace burnish::kernel
