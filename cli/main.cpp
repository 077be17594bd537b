#include <cstdio>
#include <filesystem>

#include "burnish/error.h"
#include "commands.h"
#include "interruption.h"

namespace burnish::cli {
namespace {

constexpr int kFailedCheck = 1;
constexpr int kBadInput = 2;
constexpr int kOtherFailure = 3;

bool dispatch(const Arguments& arguments) {
  switch (arguments.command) {
    case Command::build:
    case Command::optimize:
      build_command(arguments);
      break;
    case Command::run:
      run_command(arguments);
      break;
    case Command::bench:
      bench_command(arguments);
      break;
    case Command::profile:
      profile_command(arguments);
      break;
    case Command::report:
      report_command(arguments);
      break;
    case Command::inspect:
      inspect_command(arguments);
      break;
    case Command::diff:
      return diff_command(arguments);
    case Command::compare:
      return compare_command(arguments);
    case Command::doctor:
      return doctor_command(arguments);
  }
  return true;
}

/// The number of words that name the trtexec command, which a link of that name does too.
int trtexec_words(const std::vector<std::string>& words) {
  if (!words.empty() && std::filesystem::path(words[0]).filename() == "trtexec") return 1;
  return words.size() > 1 && words[1] == "trtexec" ? 2 : 0;
}

}  // namespace
}  // namespace burnish::cli

int main(int argc, char** argv) {
  namespace cli = burnish::cli;
  const std::vector<std::string> words(argv, argv + argc);
  const int named = cli::trtexec_words(words);
  const auto failure = [&](const std::exception& error, int status) {
    cli::end_if_interrupted();
    if (named == 0) std::fprintf(stderr, "error: %s\n", error.what());
    return status;
  };
  try {
    bool passed = true;
    if (named > 0) {
      cli::trtexec_command(words[0] + (named == 2 ? " trtexec" : ""),
                           {words.begin() + named, words.end()});
    } else if (words.size() > 1 && words[1] == "serve") {
      cli::serve_command({words.begin() + 2, words.end()});
    } else if (const auto arguments = cli::parse_arguments(argc, argv)) {
      passed = cli::dispatch(*arguments);
    }
    if (std::fflush(stdout) != 0) throw burnish::Error("cannot write to standard output");
    cli::end_if_interrupted();
    return passed ? 0 : cli::kFailedCheck;
  } catch (const burnish::InputError& error) {
    return failure(error, cli::kBadInput);
  } catch (const std::exception& error) {
    return failure(error, cli::kOtherFailure);
  }
}
