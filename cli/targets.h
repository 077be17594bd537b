#pragma once

#include <filesystem>
#include <vector>

namespace burnish::cli {

/// Finds out before long work that a result could not be kept, or would replace one of the files
/// that it is made from. An empty path is no target.
void check_targets(const std::vector<std::filesystem::path>& targets,
                   const std::vector<std::filesystem::path>& sources = {});

}  // namespace burnish::cli
