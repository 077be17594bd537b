// Lines as trtexec prints them.
#pragma once

#include <fmt/format.h>

#include <array>
#include <ctime>
#include <string>

#include "words.h"

namespace burnish::cli::trtexec {

/// Warnings and errors go to standard error. Each line of the text gets the prefix.
inline void log_line(char severity, const std::string& text) {
  const std::time_t now = std::time(nullptr);
  std::tm parts{};
  std::array<char, 32> stamp{};
  std::strftime(stamp.data(), stamp.size(), "%m/%d/%Y-%H:%M:%S", localtime_r(&now, &parts));
  std::FILE* stream = severity == 'W' || severity == 'E' ? stderr : stdout;
  for (const std::string& line : split(text, '\n'))
    fmt::print(stream, "[{}] [{}] {}\n", stamp.data(), severity, printable(line));
  std::fflush(stream);
}

inline void log_info(const std::string& text) { log_line('I', text); }
inline void log_warning(const std::string& text) { log_line('W', text); }

}  // namespace burnish::cli::trtexec
