// What the command line said, before any of it is interpreted.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "burnish/benchmark.h"
#include "burnish/diff.h"
#include "burnish/optimize.h"

namespace burnish::cli {

enum class Command : std::uint8_t {
  build,
  optimize,
  run,
  bench,
  profile,
  diff,
  report,
  compare,
  inspect,
  doctor
};

struct CompareArguments {
  std::string reference;
  std::string reference_precision;
  std::string model;
  std::string python;
  std::vector<std::string> atol;
  std::vector<std::string> rtol;
  std::string statistic = "elemwise";
  std::vector<std::string> ranges;
  std::vector<std::string> input_shapes;
  std::uint32_t seed = 1;
  std::optional<std::size_t> iterations;
  std::string loaded_inputs;
  std::string saved_inputs;
  std::string loaded_outputs;
  std::string saved_outputs;
  std::string subgraph;
  bool all_tensors = false;
  bool validate = false;
  bool fail_fast = false;
};

struct Arguments {
  Command command = Command::build;
  std::string source;
  std::string second_source;

  std::string device = BuildOptions{}.device;
  int threads = 0;
  std::size_t memory_budget = 0;
  std::string timing_cache;
  std::string tune = "missing";
  std::vector<std::string> plugins;
  bool allow_timing_only = false;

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
  std::vector<std::string> layer_tactics;
  bool timing_only = false;
  bool overlap_layers = true;
  int tune_streams = BuildOptions{}.tune_streams;
  std::string reuse;
  bool retune = true;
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

  std::string html_path;
  std::string csv_path;
  std::string trace_path;
  std::size_t top = 0;
  double threshold = kDefaultThresholdPercent;
  /// Which run of each source's file, counted from 1.
  std::array<std::size_t, 2> runs{};

  CompareArguments compare;

  bool json = false;
  bool verbose = false;
  bool quiet = false;
};

/// Gives nothing if it only printed help or the version. Throws InputError on bad usage.
std::optional<Arguments> parse_arguments(int argc, char** argv);

}  // namespace burnish::cli
