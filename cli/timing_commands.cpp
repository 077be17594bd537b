// profile, diff and report.
#include <fmt/format.h>

#include "commands.h"
#include "input_files.h"
#include "interruption.h"
#include "source.h"
#include "targets.h"
#include "timing_tables.h"
#include "words.h"

namespace burnish::cli {
namespace {

bool is_runnable(const std::filesystem::path& path) {
  return is_engine(path) || path.extension() == ".onnx";
}

/// `flag` is the one that gave `number`.
RunProfile chosen_run(const std::string& path, std::size_t number, const char* flag) {
  std::vector<RunProfile> runs = load_profiles(path);
  if (number == 0 && runs.size() == 1) number = 1;
  if (number >= 1 && number <= runs.size()) return std::move(runs[number - 1]);
  std::string list;
  for (std::size_t i = 0; i < runs.size(); ++i) {
    list += fmt::format(
        "\n  {}: {}, {} layers  {}", i + 1,
        runs[i].compute ? fmt::format("{:g} ms", runs[i].compute->median_ms) : "no summary",
        runs[i].layers.size(), printable(fmt::format("{}", fmt::join(runs[i].flags, " ")), 160));
  }
  throw InputError(fmt::format("{} holds {} run{}; say which with {} N{}", path, runs.size(),
                               runs.size() == 1 ? "" : "s", flag, list));
}

BenchmarkOptions timing_options(const Arguments& arguments, const Tensors& inputs) {
  BenchmarkOptions options = benchmark_options(arguments, inputs);
  options.progress = interruptible_progress(arguments.quiet);
  return options;
}

RunProfile measured(const Arguments& arguments, const std::string& path) {
  const Engine engine = open_engine(arguments, path);
  const Tensors inputs = read_inputs(arguments, engine);
  RunProfile profile = profile_engine(engine, timing_options(arguments, inputs));
  profile.origin = path;
  return profile;
}

RunProfile profile_of(const Arguments& arguments) {
  return is_runnable(arguments.source) ? measured(arguments, arguments.source)
                                       : chosen_run(arguments.source, arguments.runs[0], "--run");
}

ProfileDiff diff_of(Arguments arguments) {
  // Transfers are no part of the compute time, and they let the GPU cool between runs.
  arguments.benchmark.transfers = false;
  const std::array paths{arguments.source, arguments.second_source};
  // The files are read first, since they fail soonest.
  std::array<RunProfile, 2> sides;
  for (const std::size_t i : {0, 1}) {
    if (!is_runnable(paths.at(i)))
      sides.at(i) =
          chosen_run(paths.at(i), arguments.runs.at(i), i == 0 ? "--before-run" : "--after-run");
  }
  if (is_runnable(paths[0]) && is_runnable(paths[1])) {
    const Engine before = open_engine(arguments, paths[0]);
    const Engine after = open_engine(arguments, paths[1]);
    const Tensors inputs = read_inputs(arguments, before);
    ProfileDiff diff =
        diff_engines(before, after, timing_options(arguments, inputs), arguments.threshold);
    diff.before.origin = paths[0];
    diff.after.origin = paths[1];
    return diff;
  }
  for (const std::size_t i : {0, 1}) {
    if (is_runnable(paths.at(i))) sides.at(i) = measured(arguments, paths.at(i));
  }
  return diff_profiles(std::move(sides[0]), std::move(sides[1]), arguments.threshold);
}

void check_files(const Arguments& arguments) {
  check_targets({arguments.html_path, arguments.csv_path, arguments.trace_path},
                {arguments.source, arguments.second_source});
}

template <class Result>
void save_files(const Arguments& arguments, const Result& result) {
  if (!arguments.html_path.empty()) save_text(arguments.html_path, to_html(result));
  if (!arguments.csv_path.empty()) save_text(arguments.csv_path, to_csv(result));
}

}  // namespace

void profile_command(const Arguments& arguments) {
  check_files(arguments);
  const RunProfile profile = profile_of(arguments);
  save_files(arguments, profile);
  if (!arguments.trace_path.empty()) save_text(arguments.trace_path, to_trace(profile));
  arguments.json ? fmt::print("{}", to_json(profile)) : print_profile(profile, arguments.top);
  for (const std::string& warning : profile.warnings)
    fmt::print(stderr, "warning: {}\n", printable(warning));
}

bool diff_command(const Arguments& arguments) {
  check_files(arguments);
  const ProfileDiff diff = diff_of(arguments);
  save_files(arguments, diff);
  arguments.json ? fmt::print("{}", to_json(diff)) : print_diff(diff, arguments.top);
  return !diff.is_slowdown;
}

void report_command(const Arguments& arguments) {
  check_files(arguments);
  std::optional<ProfileDiff> diff;
  if (!arguments.second_source.empty()) {
    diff = diff_of(arguments);
  } else if (!is_runnable(arguments.source) && arguments.runs[0] == 0) {
    diff = load_diff(arguments.source);
  }
  const auto finish = [&](const auto& result) {
    save_files(arguments, result);
    fmt::print("{}", arguments.json ? to_json(result) : arguments.html_path + "\n");
  };
  diff ? finish(*diff) : finish(profile_of(arguments));
}

}  // namespace burnish::cli
