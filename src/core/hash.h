#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace burnish {

/// XXH3, 64 bits.
std::uint64_t checksum(std::string_view bytes);
/// XXH3, 128 bits, as 32 hex digits.
std::string digest(std::string_view bytes);

}  // namespace burnish
