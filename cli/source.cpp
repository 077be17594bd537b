#include "source.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "interruption.h"
#include "words.h"

namespace burnish::cli {
namespace {

/// Splits at the last "=", since a name in a model may hold any character, or else at the first.
std::pair<std::string, std::string> split_assignment(const std::string& flag,
                                                     const std::string& text,
                                                     const std::string& example,
                                                     bool at_last = true) {
  const std::size_t equals = at_last ? text.rfind('=') : text.find('=');
  if (equals == std::string::npos || equals == 0 || equals + 1 == text.size()) {
    throw InputError(
        fmt::format("{0} {1}: expected NAME=VALUE, as in {0} {2}", flag, text, example));
  }
  return {text.substr(0, equals), text.substr(equals + 1)};
}

template <class Map>
void insert_once(const std::string& flag, Map& map, const std::string& name,
                 typename Map::mapped_type value) {
  if (!map.emplace(name, std::move(value)).second) {
    throw InputError(fmt::format("{} names \"{}\" twice; give it once", flag, name));
  }
}

Profile parse_profile(const std::string& flag, const std::vector<std::string>& entries) {
  Profile profile;
  for (const std::string& entry : entries) {
    const auto [name, text] = split_assignment(flag, entry, "x=1x16:4x128:8x512");
    std::vector<Shape> shapes;
    for (const std::string& part : split(text, ':')) shapes.push_back(parse_shape(part));
    if (shapes.size() != 1 && shapes.size() != 3) {
      throw InputError(fmt::format("{} {}: give one shape, or three as MIN:OPT:MAX", flag, entry));
    }
    insert_once(flag, profile, name, {shapes.front(), shapes[shapes.size() / 2], shapes.back()});
  }
  return profile;
}

/// Once the profiles are settled, --shape can only choose the size to run at.
void check_shapes_select_size(const Arguments& arguments, const std::string& settled_by) {
  for (const auto& [name, range] : parse_profile("--shape", arguments.shapes)) {
    if (arguments.command <= Command::optimize || range.min != range.max) {
      throw InputError(fmt::format(
          "--shape cannot set the range of \"{}\", because {} already does; with a command "
          "that runs it, it may give one shape to run at",
          name, settled_by));
    }
  }
}

std::vector<Profile> parse_profiles(const Arguments& arguments) {
  std::vector<Profile> profiles;
  for (const std::string& text : arguments.profiles) {
    profiles.push_back(parse_profile("--profile", split(text, ',')));
  }
  if (!profiles.empty()) {
    check_shapes_select_size(arguments, "--profile");
  } else if (!arguments.shapes.empty()) {
    profiles.push_back(parse_profile("--shape", arguments.shapes));
  }
  return profiles;
}

template <class Options>
Options shared_options(const Arguments& arguments, Options options = {}) {
  LogLevel threshold = arguments.verbose ? LogLevel::debug : LogLevel::info;
  if (arguments.quiet) threshold = LogLevel::warning;
  options.device = arguments.device;
  options.threads = arguments.threads;
  options.memory_budget = arguments.memory_budget;
  options.timing_cache = arguments.timing_cache;
  options.log = [threshold](LogLevel level, const std::string& message) {
    if (level < threshold) return;
    fmt::print(stderr, "{}{}\n", level == LogLevel::warning ? "warning: " : "", message);
  };
  options.progress = interruptible_progress(arguments.quiet);
  return options;
}

/// What the engine of --reuse was built with, less what the flags say anew.
BuildOptions inherited_options(const Arguments& arguments) {
  if (arguments.reuse.empty()) return {};
  BuildOptions options = stored_options(arguments.reuse);
  if (!arguments.precision.empty() && parse_precision(arguments.precision) != options.precision) {
    options.layer_tactics.clear();
    options.lifted_layers.clear();
  }
  if (!arguments.quantize.empty() && parse_quantization(arguments.quantize) != options.quantize) {
    options.calibration.clear();
    options.lifted_layers.clear();
    options.timing_only = false;
  }
  if (!arguments.calibration.empty()) options.timing_only = false;
  if (!arguments.layer_precisions.empty()) options.layer_precisions.clear();
  if (!arguments.layer_tactics.empty()) options.layer_tactics.clear();
  if (!arguments.io_formats.empty()) options.io_formats.clear();
  if (!arguments.in_place_outputs.empty()) options.in_place_outputs.clear();
  return options;
}

CalibrationOptions calibration_options(const Arguments& arguments) {
  return {parse_calibration_method(arguments.calibration_method), arguments.percentile};
}

Calibration calibrate(const Arguments& arguments, const Network& network,
                      const BuildOptions& options) {
  if (options.quantize != Quantization::int8 && options.quantize != Quantization::fp8)
    throw InputError(
        "--calibration serves only --quantize int8 and --quantize fp8; give one of those");
  std::error_code ignored;
  if (!std::filesystem::is_directory(arguments.calibration, ignored))
    return load_calibration(arguments.calibration);
  const CalibrationOptions method = calibration_options(arguments);
  const Samples samples = samples_in(arguments.calibration, network);
  Calibrator calibrator(network, options);
  for (std::size_t i = 0; i < samples.count; ++i) calibrator.add(samples.read(i));
  return calibrator.ranges(method);
}

}  // namespace

BuildOptions build_options(const Arguments& arguments) {
  BuildOptions options = shared_options(arguments, inherited_options(arguments));
  const auto is_given = [&](const char* flag) {
    return std::ranges::count(arguments.build_only_flags, flag) > 0;
  };
  if (!arguments.precision.empty()) options.precision = parse_precision(arguments.precision);
  if (!arguments.quantize.empty()) options.quantize = parse_quantization(arguments.quantize);
  for (const std::string& entry : arguments.layer_precisions) {
    const auto [pattern, precision] =
        split_assignment("--layer-precision", entry, "'/head/*=fp32'");
    options.layer_precisions.emplace_back(pattern, parse_precision(precision));
  }
  for (const std::string& entry : arguments.layer_tactics)
    options.layer_tactics.push_back(
        split_assignment("--layer-tactic", entry, "'/stem/Conv=tma:128x64/4'", false));
  for (const std::string& entry : arguments.io_formats) {
    const auto [name, format] = split_assignment("--io-format", entry, "x=uint8:hwc");
    insert_once("--io-format", options.io_formats, name, format);
  }
  for (const std::string& entry : arguments.in_place_outputs) {
    const auto [output, input] = split_assignment("--in-place", entry, "present=past");
    insert_once("--in-place", options.in_place_outputs, output, input);
  }
  if (auto profiles = parse_profiles(arguments); !profiles.empty())
    options.profiles = std::move(profiles);
  if (is_given("--pad-output")) options.padded_outputs = arguments.padded_outputs;
  if (is_given("--optimization-level")) options.optimization_level = arguments.optimization_level;
  if (is_given("--workspace-limit")) options.workspace_limit = arguments.workspace_limit;
  if (is_given("--tune-streams")) options.tune_streams = arguments.tune_streams;
  if (is_given("--disable-library")) options.disabled_libraries = arguments.disabled_libraries;
  options.timing_only |= arguments.timing_only;
  options.overlap_layers &= arguments.overlap_layers;
  options.reuse = arguments.reuse;
  options.retune = arguments.retune;
  if (!options.reuse.empty() && !to_flags(options).empty())
    options.log(LogLevel::info, fmt::format("with those of {}, the options are {}", arguments.reuse,
                                            shell_words(to_flags(options))));
  return options;
}

LoadOptions load_options(const Arguments& arguments) {
  auto options = shared_options<LoadOptions>(arguments);
  options.tune = parse_tune_policy(arguments.tune);
  const bool reads_results =
      arguments.command == Command::run || arguments.command == Command::compare;
  options.allow_timing_only = arguments.allow_timing_only || !reads_results;
  return options;
}

bool is_engine(const std::filesystem::path& path) {
  // A damaged engine should be reported as one, and not as a damaged model.
  return is_engine_file(path) || path.extension() == ".engine";
}

Optimized optimize_source(const Arguments& arguments) {
  if (arguments.calibration.empty())
    throw InputError(
        "optimize needs samples; give a folder of .npy or .npz files with --calibration");
  if (is_engine_file(arguments.source))
    throw InputError(arguments.source + " is an engine; optimize needs the ONNX model");
  for (const std::string& library : arguments.plugins) load_plugin(library);
  const OptimizeOptions options{build_options(arguments), calibration_options(arguments),
                                named_metric(arguments.metric), arguments.max_drop,
                                arguments.held_out};
  const Network network = Network::from_onnx(arguments.source);
  return optimize(network, samples_in(arguments.calibration, network), options);
}

Engine open_engine(const Arguments& arguments, const std::filesystem::path& path) {
  const LoadOptions loading = load_options(arguments);
  for (const std::string& library : arguments.plugins) load_plugin(library);
  if (!is_engine(path)) {
    BuildOptions options = build_options(arguments);
    const Network network = Network::from_onnx(path);
    if (!arguments.calibration.empty())
      options.calibration = calibrate(arguments, network, options);
    return build(network, options);
  }
  if (!arguments.build_only_flags.empty()) {
    throw InputError(fmt::format("{} is an engine, so {} cannot apply; pass the ONNX model instead",
                                 path.string(), fmt::join(arguments.build_only_flags, ", ")));
  }
  check_shapes_select_size(arguments, "the engine");
  return Engine::load(path, loading);
}

std::map<std::string, Shape> requested_shapes(const Arguments& arguments) {
  std::map<std::string, Shape> shapes;
  for (const auto& [name, range] : parse_profile("--shape", arguments.shapes)) {
    shapes[name] = range.opt;
  }
  return shapes;
}

std::map<std::string, std::filesystem::path> named_files(const std::string& flag,
                                                         const std::vector<std::string>& values,
                                                         const std::vector<TensorInfo>& tensors) {
  std::map<std::string, std::filesystem::path> files;
  for (const std::string& value : values) {
    const std::size_t equals = value.find('=');
    if (equals == std::string::npos) {
      if (tensors.size() != 1) {
        throw InputError(fmt::format("{} {}: say which tensor it is, as NAME=FILE", flag, value));
      }
      insert_once(flag, files, tensors.front().name, value);
    } else {
      const std::string name = value.substr(0, equals);
      check_name(flag, name, tensors);
      insert_once(flag, files, name, value.substr(equals + 1));
    }
  }
  return files;
}

std::map<std::string, TensorView> views_of(const Tensors& tensors) {
  std::map<std::string, TensorView> views;
  for (const auto& [name, tensor] : tensors) views[name] = tensor.view();
  return views;
}

BenchmarkOptions benchmark_options(const Arguments& arguments, const Tensors& inputs) {
  BenchmarkOptions options = arguments.benchmark;
  options.inputs = views_of(inputs);
  options.progress = interruptible_progress(true);
  options.shapes = requested_shapes(arguments);
  for (const auto& entry : inputs) options.shapes.erase(entry.first);
  return options;
}

void check_name(const std::string& flag, const std::string& name,
                const std::vector<TensorInfo>& tensors) {
  std::vector<std::string> names;
  for (const TensorInfo& tensor : tensors) names.push_back(tensor.name);
  if (std::ranges::find(names, name) == names.end()) {
    throw InputError(fmt::format("{}: the model has no \"{}\"; use one of \"{}\"", flag, name,
                                 fmt::join(names, "\", \"")));
  }
}

}  // namespace burnish::cli
