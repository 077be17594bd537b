// What a Custom node records of its plugin and its attributes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace burnish::plugin {

using Attribute = std::variant<std::vector<std::int64_t>, std::vector<double>, std::string>;

struct Request {
  std::string plugin;
  int version = 0;
  /// A result beyond these is the workspace.
  std::size_t output_count = 0;
  std::map<std::string, Attribute> attributes;
};

/// "plugin:version:outputs;name:i:1:2;name:r:0.5;name:t:text". Engine files hold this form.
std::string encode(const Request& request);
Request decode(std::string_view text);

}  // namespace burnish::plugin
