#include "arguments.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <span>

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
  command
      .add_option("--tune-streams", arguments.tune_streams,
                  "Tune for the throughput of this many contexts that share a GPU")
      ->capture_default_str();
  add_repeated(command, "--disable-library", "NAME", arguments.disabled_libraries,
               "Keep cublaslt or cudnn from competing");
  add_repeated(command, "--layer-tactic", "PATTERN=TACTIC", arguments.layer_tactics,
               "Force a tactic on the layers whose names or nodes match");
  command.add_flag("--timing-only", arguments.timing_only,
                   "Make up the ranges for int8 or fp8. The results are then wrong");
  command.add_flag_callback(
      "--no-overlap", [&arguments] { arguments.overlap_layers = false; },
      "Never run independent layers side by side");
  CLI::Option* reuse =
      command
          .add_option("--reuse", arguments.reuse,
                      "An earlier engine, whose options are the defaults and whose tactics compete")
          ->type_name("ENGINE");
  command
      .add_flag_callback(
          "--no-retune", [&arguments] { arguments.retune = false; },
          "Take the tactics of --reuse as they are")
      ->needs(reuse);
  command.option_defaults()->group("Options");
}

CLI::App& add_command(CLI::App& app, Command id, const std::string& name, const std::string& help,
                      Arguments& arguments, const std::string& source = "MODEL-or-ENGINE",
                      const std::string& source_help = "An ONNX model or a Burnish engine") {
  CLI::App& command = *app.add_subcommand(name, help);
  command.add_option(source, arguments.source, source_help)->type_name("")->required();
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
  command.add_flag("--allow-timing-only", arguments.allow_timing_only,
                   "Load an engine whose ranges were made up");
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

void add_build_commands(CLI::App& app, Arguments& arguments) {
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
}

void add_input_option(CLI::App& command, Arguments& arguments) {
  add_repeated(command, "-i,--input", "NAME=FILE", arguments.inputs,
               "An input, as .npy, .npz, an ONNX TensorProto or raw bytes (.bin, .raw, .dat)");
}

void add_run_command(CLI::App& app, Arguments& arguments) {
  CLI::App& run = add_command(app, Command::run, "run", "Run once and show the outputs", arguments);
  add_input_option(run, arguments);
  add_repeated(run, "-o,--output", "NAME=FILE", arguments.outputs, "Save an output as .npy");
  run.add_option("--output-dir", arguments.output_folder, "Save every output here as NAME.npy")
      ->type_name("FOLDER");
}

void add_timing_options(CLI::App& command, Arguments& arguments) {
  add_input_option(command, arguments);
  BenchmarkOptions& timing = arguments.benchmark;
  command.add_option("--warmup", timing.warmup_seconds, "Seconds to run before measuring")
      ->capture_default_str();
  command.add_option("--seconds", timing.seconds, "Measure for at least this long")
      ->capture_default_str();
  command.add_option("--iterations", timing.iterations, "Measure at least this many runs")
      ->check(CLI::Range(1, 1'000'000'000).description(""))
      ->capture_default_str();
  command.add_flag_callback(
      "--no-transfers", [&timing] { timing.transfers = false; },
      "Leave the inputs and outputs on the GPU");
  command.add_flag_callback(
      "--no-cuda-graph", [&timing] { timing.cuda_graph = false; }, "Launch each kernel by itself");
  command.add_option("--use-profile", timing.profile, "Run this profile, counted from 0")
      ->type_name("N");
}

void add_timing_commands(CLI::App& app, Arguments& arguments) {
  constexpr const char* kSide =
      "An engine, a model, a Burnish profile, a trtexec log or trtexec's profile JSON";
  CLI::App& bench =
      add_command(app, Command::bench, "bench", "Measure latency and throughput", arguments);
  CLI::App& profile = add_command(app, Command::profile, "profile", "Show where the time goes",
                                  arguments, "SOURCE", kSide);
  CLI::App& diff = add_command(app, Command::diff, "diff", "Explain a change in speed", arguments,
                               "BEFORE", kSide);
  CLI::App& report =
      add_command(app, Command::report, "report", "Make a web page of a profile or a diff",
                  arguments, "SOURCE", std::string(kSide) + ", or a diff's JSON");
  for (CLI::App* command : {&bench, &profile, &diff, &report})
    add_timing_options(*command, arguments);
  bench.add_option("--streams", arguments.benchmark.streams, "Contexts that run at the same time")
      ->capture_default_str();
  bench.add_flag("--thread-per-stream", arguments.benchmark.thread_per_stream,
                 "Give each stream a host thread");

  diff.add_option("AFTER", arguments.second_source, "The same")->type_name("")->required();
  report.add_option("AFTER", arguments.second_source, "For a diff: the later side")->type_name("");
  report.add_option("-o,--output", arguments.html_path, "The page to write")
      ->type_name("FILE")
      ->required();
  profile.add_option("--trace", arguments.trace_path, "Write a trace that Perfetto opens")
      ->type_name("FILE");
  for (CLI::App* command : {&profile, &report})
    command->add_option("--run", arguments.runs[0], "Which run of a file that has several, from 1")
        ->type_name("N");
  for (CLI::App* command : {&profile, &diff}) {
    command->add_option("--html", arguments.html_path, "Write the page of \"burnish report\"")
        ->type_name("FILE");
    command->add_option("--csv", arguments.csv_path, "Write the layers as CSV")->type_name("FILE");
    command
        ->add_option("--top", arguments.top, "List only this many layers, those that matter most")
        ->type_name("N");
  }
  for (CLI::App* command : {&diff, &report}) {
    command
        ->add_option("--threshold", arguments.threshold, "The percent by which AFTER may be slower")
        ->capture_default_str();
    command->add_option("--before-run", arguments.runs[0], "Which run of BEFORE, from 1")
        ->type_name("N");
    command->add_option("--after-run", arguments.runs[1], "Which run of AFTER, from 1")
        ->type_name("N");
  }
}

void add_compare_command(CLI::App& app, Arguments& arguments) {
  CLI::App& command = add_command(app, Command::compare, "compare",
                                  "Check results, and find where they go wrong", arguments);
  CompareArguments& given = arguments.compare;
  const auto add_file = [&](const char* flag, std::string& path, const char* help) {
    return command.add_option(flag, path, help)->type_name("FILE");
  };
  CLI::Option* reference =
      command
          .add_option("--reference", given.reference,
                      "cpu (the default), cuda, cuda:N, onnxruntime, an engine, or none")
          ->type_name("R");
  CLI::Option* runtime = command
                             .add_flag_callback(
                                 "--onnxrt", [&given] { given.reference = "onnxruntime"; },
                                 "The same as --reference onnxruntime")
                             ->excludes(reference);
  add_file("--load-outputs", given.loaded_outputs,
           "Saved results are the reference: .npz, or Polygraphy's JSON")
      ->excludes(reference, runtime);
  command
      .add_option(
          "--reference-precision", given.reference_precision,
          "On a device: fp32 (the default), another, or \"same\" for all of the engine's options")
      ->type_name("P");
  add_file("--model", given.model, "For an engine: the ONNX model that it was built from");
  add_file("--python", given.python, "A Python that has ONNX Runtime");
  add_repeated(command, "--atol", "[NAME:]X ...", given.atol,
               "The absolute tolerance. Default: 1e-5");
  add_repeated(command, "--rtol", "[NAME:]X ...", given.rtol,
               "The relative tolerance. Default: 1e-5");
  command.add_option("--check-error-stat", given.statistic, "elemwise, max, mean or median")
      ->capture_default_str();
  command.add_flag("--all-tensors", given.all_tensors,
                   "Compare every tensor, and not only the outputs");
  command.add_flag("--validate", given.validate, "Fail on NaN and infinity");
  command.add_flag("--fail-fast", given.fail_fast, "Stop at the first tensor that fails");
  add_repeated(command, "--val-range", "[NAME:][LOW,HIGH] ...", given.ranges,
               "The range of random inputs. Default: [0,1]");
  add_repeated(command, "--input-shapes", "NAME:[N,N] ...", given.input_shapes,
               "The shapes of random inputs");
  command.add_option("--seed", given.seed, "For random inputs")->capture_default_str();
  command
      .add_option("--iterations,--iters", given.iterations,
                  "The number of runs. Default: 1, or all that were saved")
      ->check(CLI::Range(1, 1'000'000).description(""));
  add_input_option(command, arguments);
  add_file("--load-inputs", given.loaded_inputs, "Inputs as .npz, or Polygraphy's JSON")
      ->excludes("--input");
  add_file("--save-inputs", given.saved_inputs, "Write the inputs as .npz");
  add_file("--save-outputs", given.saved_outputs, "Write the engine's results as .npz");
  add_file("--save-engine", arguments.engine_path, "Write the engine under test");
  add_file("--save-subgraph", given.subgraph,
           "Write the smallest ONNX model that fails, with its inputs");
}

void add_inspection_commands(CLI::App& app, Arguments& arguments) {
  add_command(app, Command::inspect, "inspect", "Show what a model or an engine holds", arguments)
      .add_flag("--layers", arguments.layers, "List each layer or node");
  app.add_subcommand("doctor", "Check the GPU, the driver and the libraries")
      ->callback([&arguments] { arguments.command = Command::doctor; })
      ->add_flag("--json", arguments.json, "Print the result as JSON");
  // It is listed for --help alone: its flags have a syntax of their own.
  app.add_subcommand("serve", "Serve over HTTP on Ray; see burnish serve --help");
  app.add_subcommand("trtexec", "Take trtexec's flags, and print what it does");
}

/// Polygraphy's flags take several values. Each gets a flag of its own, so that CLI11 neither
/// splits "[0,1]" nor takes the model for one. The result is in reverse, as CLI11 wants it.
std::vector<std::string> one_value_a_flag(int argc, char** argv) {
  std::vector<std::string> words;
  std::string open;
  for (const std::string word : std::span(argv, argc).subspan(1)) {
    const bool is_list = open == "--val-range" || open == "--input-shapes";
    const bool is_value =
        is_list
            ? word.ends_with(']')
            : word.find_first_not_of("0123456789.eE+-", word.rfind(':') + 1) == std::string::npos;
    if (!open.empty() && words.back() != open) {
      if (is_value && !word.starts_with("--"))
        words.push_back(open);
      else
        open.clear();
    }
    if (word == "--atol" || word == "--rtol" || word == "--val-range" || word == "--input-shapes")
      open = word;
    words.push_back(word);
  }
  std::ranges::reverse(words);
  return words;
}

}  // namespace

std::optional<Arguments> parse_arguments(int argc, char** argv) {
  Arguments arguments;
  CLI::App app("Turns a trained network into a tuned inference engine, and runs it.", "burnish");
  app.set_version_flag("--version", "burnish " + version());
  app.require_subcommand(0, 1);

  add_build_commands(app, arguments);
  add_run_command(app, arguments);
  add_timing_commands(app, arguments);
  add_compare_command(app, arguments);
  add_inspection_commands(app, arguments);

  try {
    app.parse(one_value_a_flag(argc, argv));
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
