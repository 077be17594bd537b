#include "words.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <sstream>

#include "burnish/error.h"

namespace burnish::cli {

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  std::istringstream stream(text + separator);
  for (std::string part; std::getline(stream, part, separator);) parts.push_back(part);
  return parts;
}

double parse_number(const std::string& flag, const std::string& text) {
  double value = 0;
  const char* end = text.data() + text.size();
  const char* start = text.data() + std::min(text.find_first_not_of(" +"), text.size());
  const auto [stop, error] = std::from_chars(start, end, value);
  if (stop != end || error != std::errc{} || !std::isfinite(value))
    throw InputError(fmt::format("{}: \"{}\" is not a number", flag, text));
  return value;
}

std::string printable(std::string text, std::size_t most) {
  std::ranges::replace_if(text, [](unsigned char c) { return c < ' ' || c == 0x7F; }, ' ');
  if (text.size() <= most) return text;
  const auto boundary = [&](std::size_t at) {
    while (at > 0 && (static_cast<unsigned char>(text[at]) & 0xC0U) == 0x80) --at;
    return at;
  };
  const std::size_t half = (most - 5) / 2;
  return text.substr(0, boundary(half)) + " ... " + text.substr(boundary(text.size() - half));
}

std::string size_text(std::size_t bytes) {
  constexpr std::array kUnits{"bytes", "KiB", "MiB", "GiB", "TiB"};
  auto size = static_cast<double>(bytes);
  std::size_t unit = 0;
  for (; size >= 1024 && unit + 1 < kUnits.size(); ++unit) size /= 1024;
  return fmt::format("{:.{}f} {}", size, unit == 0 ? 0 : 1, kUnits.at(unit));
}

std::string shell_words(const std::vector<std::string>& words) {
  const auto is_plain = [](unsigned char c) {
    return std::isalnum(c) != 0 ||
           std::string_view("-_=./:,+").find(static_cast<char>(c)) != std::string_view::npos;
  };
  std::string line;
  for (const std::string& word : words) {
    std::string quoted = "'";
    for (const char c : word) quoted += c == '\'' ? "'\\''" : std::string{c};
    line += (line.empty() ? "" : " ") + (std::ranges::all_of(word, is_plain) ? word : quoted + "'");
  }
  return line;
}

}  // namespace burnish::cli
