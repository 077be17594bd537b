#include "core/cpu_quota.h"

#include <algorithm>
#include <fstream>
#include <string>

namespace burnish {

std::optional<int> quota_cores(const std::filesystem::path& groups,
                               const std::filesystem::path& memberships) {
  std::optional<int> least;
  std::ifstream lines(memberships);
  for (std::string line; std::getline(lines, line);) {
    // A line is "number:controllers:path". The second version of control groups names none.
    const size_t first = line.find(':');
    const size_t second = line.find(':', first + 1);
    if (second == std::string::npos) continue;
    const std::string controllers = line.substr(first + 1, second - first - 1);
    // Each enclosing group limits it too, and a container sees its own group as the root.
    for (auto group = std::filesystem::path(line.substr(second + 1)).relative_path();;
         group = group.parent_path()) {
      const std::filesystem::path folder = groups / controllers / group;
      double quota = 0;
      double period = 0;
      if (controllers.empty()) {
        std::ifstream(folder / "cpu.max") >> quota >> period;
      } else if (controllers.find("cpu") != std::string::npos) {
        std::ifstream(folder / "cpu.cfs_quota_us") >> quota;
        std::ifstream(folder / "cpu.cfs_period_us") >> period;
      }
      if (quota > 0 && period > 0) {
        // Threads that spin would use up a part of a core's time, and then all be stopped.
        const auto cores = static_cast<int>(std::clamp(quota / period, 1.0, 1e6));
        least = std::min(least.value_or(cores), cores);
      }
      if (group.empty()) break;
    }
  }
  return least;
}

}  // namespace burnish
