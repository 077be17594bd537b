#include <chrono>

#include "commands.h"
#include "interruption.h"
#include "targets.h"
#include "trtexec_build.h"
#include "trtexec_log.h"
#include "trtexec_results.h"

namespace burnish::cli {
namespace trtexec {
namespace {

void log_section(const char* title, const Facts& facts) {
  log_info(fmt::format("=== {} ===", title));
  for (const auto& [what, value] : facts) log_info(fmt::format("{}: {}", what, value));
}

void log_options(const Flags& flags) {
  const auto state = [](bool on) -> std::string { return on ? "Enabled" : "Disabled"; };
  const BenchmarkOptions& timing = flags.benchmark;
  log_section("Model Options",
              {{"Format", flags.loaded_engine.empty() ? "ONNX" : "Engine"}, {"Model", flags.onnx}});
  log_section("Build Options",
              {{"Precision",
                fmt::format("FP32{}{}{}{}", flags.fp16 ? "+FP16" : "", flags.bf16 ? "+BF16" : "",
                            flags.int8 ? "+INT8" : "", flags.fp8 ? "+FP8" : "")},
               {"TF32", state(flags.tf32)},
               {"Calibration", flags.calibration},
               {"Workspace",
                fmt::format("{:g} MiB", static_cast<double>(flags.build.workspace_limit) / 0x1p20)},
               {"BuilderOptimizationLevel", std::to_string(flags.build.optimization_level)},
               {"Save engine", flags.saved_engine},
               {"Load engine", flags.loaded_engine},
               {"timingCacheFile", flags.build.timing_cache}});
  log_section("Inference Options",
              {{"Iterations", std::to_string(timing.iterations)},
               {"Duration", fmt::format("{:g}s (+ {:g}ms warm up)", timing.seconds,
                                        1e3 * timing.warmup_seconds)},
               {"Sleep time", fmt::format("{:g}ms", 1e3 * timing.delay_seconds)},
               {"Idle time", fmt::format("{:g}ms", 1e3 * timing.idle_seconds)},
               {"Inference Streams", std::to_string(timing.streams)},
               {"Data transfers", state(timing.transfers)},
               {"Spin-wait", state(timing.spin_wait)},
               {"Multithreading", state(timing.thread_per_stream)},
               {"CUDA Graph", state(timing.cuda_graph)},
               {"Separate profiling", state(true)},
               {"Skip inference", state(flags.skip_inference)}});
  for (const std::string& note : flags.notes) log_warning(note);
}

Engine obtain_engine(const Flags& flags) {
  const DeviceInfo device = describe_device(flags.build.device);
  Facts facts = device.facts;
  facts.front().first = "Selected Device";
  log_section("Device Information", facts);
  log_info("=== Engine ===");
  for (const std::string& library : flags.plugins) load_plugin(library);
  const auto start = std::chrono::steady_clock::now();
  const bool loads = !flags.loaded_engine.empty();
  if (loads && !flags.build_only.empty())
    log_warning(fmt::format("the engine is built already, so these have no effect: {}",
                            fmt::join(flags.build_only, " ")));
  Engine engine = loads
                      ? Engine::load(flags.loaded_engine, {.device = flags.build.device,
                                                           .timing_cache = flags.build.timing_cache,
                                                           .log = flags.build.log,
                                                           .allow_timing_only = true})
                      : build_fastest(flags, device);
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
  log_info(fmt::format("Engine {} in {:g} sec.", loads ? "loaded" : "built", seconds.count()));
  log_info("Chosen precision: " + precision_text(engine.precision(), engine.quantization()));
  if (inspect(engine).options.timing_only)
    log_warning(
        "the engine's 8-bit ranges are made up, so its results are wrong and it serves only for "
        "timing; give --calib for real ones");
  return engine;
}

void run(Flags flags) {
  if (flags.onnx.empty() == flags.loaded_engine.empty())
    throw InputError("give either --onnx=FILE or --loadEngine=FILE");
  check_targets({flags.saved_engine, flags.exported_times, flags.exported_profile,
                 flags.exported_output, flags.exported_layers},
                {flags.onnx, flags.calibration});
  check_targets(
      {flags.exported_times, flags.exported_profile, flags.exported_output, flags.exported_layers},
      {flags.loaded_engine});
  flags.build.progress = interruptible_progress(true);
  flags.build.log = [verbose = flags.verbose](LogLevel level, const std::string& message) {
    if (level != LogLevel::debug || verbose)
      log_line(level == LogLevel::debug  ? 'V'
               : level == LogLevel::info ? 'I'
                                         : 'W',
               "[Burnish] " + message);
  };
  log_options(flags);
  const Engine engine = obtain_engine(flags);
  if (!flags.saved_engine.empty()) engine.save(flags.saved_engine);
  report_layers(flags, engine);
  if (flags.skip_inference) return;

  const Tensors inputs = make_inputs(flags, engine);
  for (const auto& [name, tensor] : inputs)
    log_info(fmt::format("Input binding for {} with dimensions {} is created.", printable(name),
                         to_string(tensor.shape())));
  flags.benchmark.inputs = views_of(inputs);
  log_info("Starting inference");
  const BenchmarkResult result = benchmark(engine, flags.benchmark);
  report_times(flags, result);
  if (flags.dump_profile || !flags.exported_profile.empty())
    report_profile(flags, profile_engine(engine, flags.benchmark, result));
  report_outputs(flags, engine, inputs);
}

}  // namespace
}  // namespace trtexec

void trtexec_command(const std::string& program, const std::vector<std::string>& words) {
  // Scripts look for the test's name, and the brackets say what really ran.
  const auto announce = [&](const char* state) {
    fmt::print("&&&& {} TensorRT.trtexec [Burnish v{}] # {}\n", state, version(),
               printable(fmt::format("{} {}", program, fmt::join(words, " "))));
    std::fflush(stdout);
  };
  announce("RUNNING");
  try {
    const trtexec::Flags flags = trtexec::parse_flags(words);
    flags.help || words.empty() ? fmt::print("{}", trtexec::usage()) : trtexec::run(flags);
  } catch (const std::exception& error) {
    trtexec::log_line('E', error.what());
    announce("FAILED");
    throw;
  }
  announce("PASSED");
}

}  // namespace burnish::cli
