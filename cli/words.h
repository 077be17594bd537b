// Small operations on the text that comes in and goes out.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace burnish::cli {

std::vector<std::string> split(const std::string& text, char separator);

/// Throws InputError, naming the flag, unless all of the text is a finite number.
double parse_number(const std::string& flag, const std::string& text);

/// Without the control characters by which a name could steer a terminal, and at most this long.
std::string printable(std::string text, std::size_t most = std::string::npos);

/// "12.5 MiB".
std::string size_text(std::size_t bytes);

/// Joined with spaces, and quoted where a shell needs it.
std::string shell_words(const std::vector<std::string>& words);

}  // namespace burnish::cli
