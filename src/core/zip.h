#pragma once

#include <functional>
#include <string>
#include <string_view>

namespace burnish {

constexpr std::string_view kZipMagic = "PK\x03\x04";

/// Calls `visit(name, contents)` for each member of a zip archive, stored or deflated.
void for_each_member(std::string_view archive,
                     const std::function<void(const std::string&, std::string_view)>& visit);

}  // namespace burnish
