#pragma once

#include <cstddef>
#include <string>

#include "burnish/options.h"

namespace burnish {

/// The caller's callbacks, either of which may be absent.
struct Reporter {
  LogCallback on_log;
  ProgressCallback on_progress;

  void log(LogLevel level, const std::string& message) const {
    if (on_log) on_log(level, message);
  }
  void progress(const std::string& phase, std::size_t done, std::size_t total) const {
    if (on_progress) on_progress({phase, done, total});
  }
};

}  // namespace burnish
