// trtexec's command line, of versions 8 to 11.
#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "burnish/benchmark.h"

namespace burnish::cli::trtexec {

/// By name, in the order given. A name may hold a `*`.
template <class Value>
using Named = std::vector<std::pair<std::string, Value>>;

struct ShapeFlags {
  Named<Shape> min;
  Named<Shape> opt;
  Named<Shape> max;
};

struct Flags {
  bool help = false;
  std::string onnx;
  std::string saved_engine;
  std::string loaded_engine;
  std::vector<std::string> plugins;

  /// Those that need no knowledge of the model.
  BuildOptions build;
  bool tf32 = true;
  bool fp16 = false;
  bool bf16 = false;
  bool int8 = false;
  bool fp8 = false;
  std::string calibration;
  Named<std::string> layer_precisions;
  std::string precision_constraints;
  std::map<std::size_t, ShapeFlags> profiles;
  std::vector<std::string> input_formats;
  std::vector<std::string> output_formats;
  /// The flags given that an existing engine cannot honour.
  std::vector<std::string> build_only;

  bool skip_inference = false;
  BenchmarkOptions benchmark{.transfers = false};
  Named<Shape> shapes;
  Named<std::string> input_files;
  std::size_t runs_per_average = 10;
  std::vector<double> percentiles{90, 95, 99};

  bool verbose = false;
  bool dump_profile = false;
  bool dump_output = false;
  bool dump_layers = false;
  std::string profiling_verbosity = "layer_names_only";
  std::string exported_times;
  std::string exported_profile;
  std::string exported_output;
  std::string exported_layers;

  /// On flags that were accepted and do nothing.
  std::vector<std::string> notes;
};

Flags parse_flags(const std::vector<std::string>& words);
std::string usage();

}  // namespace burnish::cli::trtexec
