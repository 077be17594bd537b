#include "arguments.h"

#include <CLI/CLI.hpp>

#include "burnish/engine.h"
#include "burnish/error.h"

namespace burnish::cli {
namespace {

constexpr const char* kBuildGroup = "Building from a model";

/// Takes one value per occurrence, so that it never swallows the positional argument.
CLI::Option* add_repeated(CLI::App& command, const std::string& flag, const std::string& syntax,
                          std::vector<std::string>& values, const std::string& help) {
  return command.add_option(flag, values, help)->type_name(syntax)->allow_extra_args(false);
}

void add_build_options(CLI::App& command, Arguments& arguments) {
  command.option_defaults()->group(kBuildGroup);
  command
      .add_option("--precision", arguments.precision,
                  "fp32, tf32, fp16 or bf16. Default: the model's own types")
      ->type_name("P");
  add_repeated(command, "--layer-precision", "PATTERN=P", arguments.layer_precisions,
               "The precision of the nodes whose names match. Later patterns win");
  command.add_option("--quantize", arguments.quantize, "int8, fp8, int8-weights or int4-weights")
      ->type_name("Q");
  command
      .add_option("--calibration", arguments.calibration,
                  "A folder of .npy or .npz samples, or a calibration cache")
      ->type_name("PATH");
  command
      .add_option("--calibration-method", arguments.calibration_method,
                  "mse, minmax, entropy or percentile")
      ->type_name("M")
      ->capture_default_str();
  command.add_option("--percentile", arguments.percentile, "For the percentile method")
      ->capture_default_str();
  add_repeated(command, "--io-format", "NAME=FORMAT", arguments.io_formats,
               "The type or layout of an input or output, such as x=uint8:hwc");
  add_repeated(command, "--pad-output", "NAME", arguments.padded_outputs,
               "Pad an output whose size depends on data to its bound, and add NAME_count");
  add_repeated(command, "--in-place", "OUT=IN", arguments.in_place_outputs,
               "An output that overwrites an input, as a key-value cache's new state does");
  add_repeated(command, "--profile", "NAME=RANGE,...", arguments.profiles,
               "One of several profiles, each tuned separately");
  command
      .add_option("-O,--optimization-level", arguments.optimization_level,
                  "0 times nothing; each level up to 5 times more candidates")
      ->capture_default_str();
  command
      .add_option("--workspace-limit", arguments.workspace_limit,
                  "The most scratch memory for one layer, such as 256MiB. Default: 1GiB")
      ->transform(CLI::AsSizeValue(false).description(""))
      ->type_name("SIZE");
  add_repeated(command, "--disable-library", "NAME", arguments.disabled_libraries,
               "Keep cublaslt or cudnn from competing");
  command.option_defaults()->group("Options");
}

CLI::App& add_command(CLI::App& app, Command id, const std::string& name, const std::string& help,
                      Arguments& arguments) {
  CLI::App& command = *app.add_subcommand(name, help);
  command.add_option("MODEL-or-ENGINE", arguments.source, "An ONNX model or a Burnish engine")
      ->type_name("")
      ->required();
  command.add_option("--device", arguments.device, "auto, cpu, cuda or cuda:N")
      ->capture_default_str();
  add_repeated(command, "--shape", "NAME=MIN:OPT:MAX", arguments.shapes,
               "The sizes that an input may have, or one size: x=1x3x224x224");
  command.add_option("--threads", arguments.threads, "CPU threads. Default: every core");
  command
      .add_option("--memory-budget", arguments.memory_budget,
                  "The most device memory to take, such as 8GiB. Default: what is free")
      ->transform(CLI::AsSizeValue(false).description(""))
      ->type_name("SIZE");
  command
      .add_option("--timing-cache", arguments.timing_cache, "Tuning results to reuse and update")
      ->type_name("FILE");
  command
      .add_option("--tune", arguments.tune,
                  "When an engine lacks tuning for this device: missing, never or error")
      ->capture_default_str();
  add_repeated(command, "--plugin", "LIBRARY", arguments.plugins,
               "A shared library that adds operators");
  command.add_flag("--json", arguments.json, "Print the result as JSON");
  command.add_flag("-q,--quiet", arguments.quiet, "Log only warnings, and show no progress")
      ->excludes(command.add_flag("-v,--verbose", arguments.verbose, "Log every decision"));
  add_build_options(command, arguments);
  command.callback([&command, &arguments, id] {
    arguments.command = id;
    for (const CLI::Option* option : command.get_options()) {
      if (option->get_group() == kBuildGroup && option->count() > 0) {
        arguments.build_only_flags.push_back(option->get_name());
      }
    }
  });
  return command;
}

}  // namespace

std::optional<Arguments> parse_arguments(int argc, char** argv) {
  Arguments arguments;
  CLI::App app("Turns a trained network into a tuned inference engine, and runs it.", "burnish");
  app.set_version_flag("--version", "burnish " + version());
  app.require_subcommand(0, 1);

  CLI::App& build = add_command(app, Command::build, "build", "Build an engine file", arguments);
  CLI::App& optimize =
      add_command(app, Command::optimize, "optimize",
                  "Build the fastest engine that stays accurate on samples", arguments);
  for (CLI::App* command : {&build, &optimize}) {
    command->add_option("-o,--output", arguments.engine_path, "The engine file to write")
        ->type_name("FILE")
        ->required();
    command->add_flag("--layers", arguments.layers, "List each layer and its tactic");
    command
        ->add_option("--save-calibration", arguments.saved_calibration,
                     "Write the ranges as a calibration cache")
        ->type_name("FILE");
  }
  optimize.add_option("--metric", arguments.metric, "relative_error or top1")
      ->capture_default_str();
  optimize
      .add_option("--max-drop", arguments.max_drop,
                  "The most that the metric may be on held-out samples")
      ->capture_default_str();
  optimize
      .add_option("--held-out", arguments.held_out, "The share of the samples that is held out")
      ->capture_default_str();

  CLI::App& run = add_command(app, Command::run, "run", "Run once and show the outputs", arguments);
  CLI::App& bench =
      add_command(app, Command::bench, "bench", "Measure latency and throughput", arguments);
  for (CLI::App* command : {&run, &bench}) {
    add_repeated(*command, "-i,--input", "NAME=FILE", arguments.inputs,
                 "An input, as .npy or an ONNX TensorProto");
  }
  add_repeated(run, "-o,--output", "NAME=FILE", arguments.outputs, "Save an output as .npy");
  run.add_option("--output-dir", arguments.output_folder, "Save every output here as NAME.npy")
      ->type_name("FOLDER");

  BenchmarkOptions& timing = arguments.benchmark;
  bench.add_option("--warmup", timing.warmup_seconds, "Seconds to run before measuring")
      ->capture_default_str();
  bench.add_option("--seconds", timing.seconds, "Measure for at least this long")
      ->capture_default_str();
  bench.add_option("--iterations", timing.iterations, "Measure at least this many runs")
      ->check(CLI::Range(1, 1'000'000'000).description(""))
      ->capture_default_str();
  bench.add_flag_callback(
      "--no-transfers", [&timing] { timing.transfers = false; },
      "Leave the inputs and outputs on the GPU");

  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    app.exit(request);
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    throw InputError(std::string(error.what()) + "\n  --help lists the commands and their options");
  }
  if (app.get_subcommands().empty()) throw InputError("no command was given\n" + app.help());
  return arguments;
}

}  // namespace burnish::cli
