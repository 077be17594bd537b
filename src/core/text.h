// Small string operations.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace burnish {

/// Splits at each `separator` that lies outside brackets. Empty text gives no parts.
std::vector<std::string_view> split(std::string_view text, char separator);

/// Without spaces, tabs and line ends around it.
std::string_view trimmed(std::string_view text);
/// Lines end in LF, CRLF or CR.
std::vector<std::string_view> lines_of(std::string_view text);
/// A text file's bytes as UTF-8. It drops a byte-order mark, and converts UTF-16 that has one.
std::string decode_text(std::string_view bytes);

/// Whether `text` fits `pattern`, in which `*` stands for any run of characters.
bool matches_glob(std::string_view pattern, std::string_view text);

std::int64_t parse_integer(std::string_view text);
double parse_real(std::string_view text);

/// `"a", "b"`, for messages.
std::string quoted_list(const std::vector<std::string>& names);

}  // namespace burnish
