#pragma once

#include <algorithm>
#include <array>
#include <string_view>

namespace burnish::analysis {

/// The text of a file in src/analysis/embedded.
inline std::string_view embedded(std::string_view name) {
  struct File {
    const char* name;
    const char* text;
  };
  static constexpr auto kFiles = std::to_array<File>({
#include "embedded.inc"
  });
  return std::ranges::find_if(kFiles, [&](const File& file) { return file.name == name; })->text;
}

}  // namespace burnish::analysis
