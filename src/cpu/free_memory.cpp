#include "cpu/free_memory.h"

#include <algorithm>
#include <fstream>
#include <limits>
#include <optional>
#include <sstream>
#include <string>

namespace burnish::cpu {
namespace {

/// The number after `key` in a file with one "key number" on each line.
std::optional<size_t> read_entry(const char* path, const std::string& key) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    std::istringstream words(line);
    std::string name;
    size_t value = 0;
    if (words >> name >> value && name == key) return value;
  }
  return std::nullopt;
}

}  // namespace

size_t free_host_memory() {
  constexpr size_t kKibibyte = 1024;
  const std::optional<size_t> available = read_entry("/proc/meminfo", "MemAvailable:");
  if (!available) return std::numeric_limits<size_t>::max();
  const size_t swap = read_entry("/proc/meminfo", "SwapFree:").value_or(0) * kKibibyte;
  size_t free = *available * kKibibyte;
  // A container sees the whole machine there. Of its own use, only cached files can be given up.
  if (size_t limit = 0; std::ifstream("/sys/fs/cgroup/memory.max") >> limit) {
    const size_t used = read_entry("/sys/fs/cgroup/memory.stat", "anon").value_or(0);
    free = std::min(free, limit - std::min(limit, used));
  }
  return free + swap;
}

}  // namespace burnish::cpu
