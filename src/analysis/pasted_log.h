// Undoing what terminals, editors and bug trackers do to a log.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace burnish::analysis {

struct LogLine {
  char severity = 0;  ///< 'I', 'W', 'E' or 'V' if it had trtexec's prefix.
  std::string text;   ///< Without that prefix, and with single spaces.
};

/// Joins wrapped lines, and drops colours, empty lines and a line that repeats the one before.
std::vector<LogLine> mend_log(std::string_view text);

}  // namespace burnish::analysis
