#pragma once

#include <chrono>
#include <cstddef>
#include <string>

#include "burnish/options.h"

namespace burnish {

/// The caller's callbacks, either of which may be absent.
struct Reporter {
  using Clock = std::chrono::steady_clock;

  LogCallback on_log;
  ProgressCallback on_progress;
  /// Until then, only the report that ends a phase is passed on.
  mutable Clock::time_point quiet_until{};

  void log(LogLevel level, const std::string& message) const {
    if (on_log) on_log(level, message);
  }

  /// A slow callback gets fewer reports, which keeps it to a small share of the time.
  void progress(const std::string& phase, std::size_t done, std::size_t total) const {
    constexpr int kWorkPerCallback = 30;
    constexpr std::chrono::milliseconds kFree{1};
    const Clock::time_point start = Clock::now();
    if (!on_progress || (start < quiet_until && done < total)) return;
    on_progress({phase, done, total});
    const Clock::time_point end = Clock::now();
    quiet_until = end + kWorkPerCallback * (end - start - kFree);
  }
};

}  // namespace burnish
