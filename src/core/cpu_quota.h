#pragma once

#include <filesystem>
#include <optional>

namespace burnish {

/// The whole cores' worth of time that a process may use, if a container limits that. `groups` is
/// where control groups are mounted, and `memberships` is the process's list of them.
std::optional<int> quota_cores(const std::filesystem::path& groups,
                               const std::filesystem::path& memberships);

}  // namespace burnish
