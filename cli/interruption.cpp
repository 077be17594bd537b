#include "interruption.h"

#include <sys/time.h>

#include <atomic>
#include <csignal>

namespace burnish::cli {
namespace {

std::atomic<int> received{0};

void on_timeout(int /*signal*/) { end_if_interrupted(); }

void on_signal(int signal) {
  if (received.exchange(signal) != 0) end_if_interrupted();
  std::signal(SIGALRM, on_timeout);
  const itimerval grace{.it_value = {.tv_sec = 1, .tv_usec = 500'000}};
  setitimer(ITIMER_REAL, &grace, nullptr);
}

}  // namespace

ProgressCallback interruptible_progress(bool quiet) {
  for (const int signal : {SIGINT, SIGTERM}) {
    // A shell has its background jobs ignore Ctrl-C.
    if (std::signal(signal, on_signal) == SIG_IGN) std::signal(signal, SIG_IGN);
  }
  return [console = quiet ? nullptr : console_progress()](const Progress& progress) {
    if (received != 0) throw Interrupted();
    if (console) console(progress);
  };
}

void end_if_interrupted() {
  const int signal = received;
  if (signal == 0) return;
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

}  // namespace burnish::cli
