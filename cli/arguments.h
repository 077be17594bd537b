// What the command line said, before any of it is interpreted.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "burnish/benchmark.h"
#include "burnish/optimize.h"

namespace burnish::cli {

enum class Command : std::uint8_t { build, optimize, run, bench };

struct Arguments {
  Command command = Command::build;
  std::string source;

  std::string device = BuildOptions{}.device;
  int threads = 0;
  std::size_t memory_budget = 0;
  std::string timing_cache;
  std::string tune = "missing";
  std::vector<std::string> plugins;

  std::string precision;
  std::vector<std::string> layer_precisions;
  std::string quantize;
  std::string calibration;
  std::string calibration_method = "mse";
  double percentile = CalibrationOptions{}.percentile;
  std::vector<std::string> io_formats;
  std::vector<std::string> padded_outputs;
  std::vector<std::string> in_place_outputs;
  std::vector<std::string> shapes;
  std::vector<std::string> profiles;
  int optimization_level = BuildOptions{}.optimization_level;
  std::size_t workspace_limit = BuildOptions{}.workspace_limit;
  std::vector<std::string> disabled_libraries;
  /// The flags given that an existing engine cannot honour.
  std::vector<std::string> build_only_flags;

  std::string engine_path;
  bool layers = false;
  std::string saved_calibration;
  std::string metric = "relative_error";
  double max_drop = OptimizeOptions{}.max_drop;
  double held_out = OptimizeOptions{}.held_out;

  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  std::string output_folder;
  BenchmarkOptions benchmark;

  bool json = false;
  bool verbose = false;
  bool quiet = false;
};

/// Gives nothing if it only printed help or the version. Throws InputError on bad usage.
std::optional<Arguments> parse_arguments(int argc, char** argv);

}  // namespace burnish::cli
