// Ctrl-C and SIGTERM, which stop the work at its next report so that it can save what it has.
#pragma once

#include <exception>

#include "burnish/options.h"

namespace burnish::cli {

struct Interrupted : std::exception {
  const char* what() const noexcept override { return "interrupted"; }
};

/// Reports to the console unless `quiet`, and throws Interrupted once a signal has come. From the
/// first call on, a signal leaves the process 1.5 s to end by itself.
ProgressCallback interruptible_progress(bool quiet);

/// If a signal has come, ends the process by it, which is how a shell knows to stop a script.
void end_if_interrupted();

}  // namespace burnish::cli
