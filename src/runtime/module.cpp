#include "runtime/module.h"

#include <algorithm>

namespace burnish::runtime {

std::vector<std::string> names_of(const std::vector<Port>& ports) {
  std::vector<std::string> names;
  names.reserve(ports.size());
  for (const Port& port : ports) names.push_back(port.name);
  return names;
}

bool fits(const ops::SizeProfile& profile, const Sizes& sizes) {
  return std::ranges::all_of(sizes, [&](const auto& entry) {
    const auto& [name, size] = entry;
    return profile.min.at(name) <= size && size <= profile.max.at(name);
  });
}

}  // namespace burnish::runtime
