#include "builder/pipeline.h"

#include <algorithm>
#include <chrono>
#include <system_error>
#include <tuple>

#include "builder/device_choice.h"
#include "builder/engine_file.h"
#include "builder/layer_names.h"
#include "builder/memory_budget.h"
#include "builder/planner.h"
#include "builder/sections.h"
#include "builder/tactic_choice.h"
#include "builder/tuning_sizes.h"
#include "builder/weight_upload.h"
#include "core/fail.h"
#include "ir/origin.h"
#include "ir/scopes.h"
#include "ops/import.h"
#include "passes/in_place_outputs.h"
#include "passes/pad_outputs.h"
#include "passes/passes.h"
#include "quantize/plan.h"
#include "quantize/quantize.h"

namespace burnish::builder {
namespace {

using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

void check_timing_cache_path(const std::filesystem::path& path) {
  std::error_code ignored;
  if (std::filesystem::is_directory(path, ignored)) {
    fail("{}: the timing cache is a folder; name a file", path.string());
  }
  if (path.has_parent_path() && !std::filesystem::is_directory(path.parent_path(), ignored)) {
    fail("{}: the timing cache's folder does not exist; create it", path.string());
  }
}

void check_options(const BuildOptions& options) {
  constexpr int kHighestLevel = backend::SearchOptions::kHighestLevel;
  if (options.optimization_level < 0 || options.optimization_level > kHighestLevel) {
    fail("the optimization level is {}; use 0 to {}", options.optimization_level, kHighestLevel);
  }
  for (const std::string& library : options.disabled_libraries) {
    if (library != "cublaslt" && library != "cudnn") {
      fail("\"{}\" is not a library that can be disabled; use cublaslt or cudnn", library);
    }
  }
  for (const auto& [name, range] : options.calibration) {
    const auto is_size = [](float value) { return std::isfinite(value) && value >= 0; };
    if (!is_size(range.scale) ||
        !is_size(range.high.value_or(0) -
                 std::min(range.low.value_or(0), range.high.value_or(0))) ||
        !std::ranges::all_of(range.channels, is_size) ||
        !std::ranges::all_of(range.means, [](float mean) { return std::isfinite(mean); })) {
      fail("the calibration of \"{}\" is negative or not finite; calibrate again", name);
    }
  }
  if (constexpr int kMost = backend::SearchOptions::kMostStreams;
      options.tune_streams < 1 || options.tune_streams > kMost)
    fail("an engine cannot be tuned for {} streams; use 1 to {}", options.tune_streams, kMost);
  if (options.timing_repeats < 1)
    fail("the timing repeats are {}; use 1 or more", options.timing_repeats);
  if (!options.retune && options.reuse.empty())
    fail("without retuning there is nothing to replay; name an engine to reuse");
  if (options.timing_only && !quantize::codes_activations(options.quantize))
    fail("only int8 and fp8 have ranges to make up; ask for one of them, or not for timing only");
  check_timing_cache_path(options.timing_cache);
}

/// The first half: nothing here depends on the device.
PortableModel optimize(const onnx::Model& model, const BuildOptions& options,
                       bool keeps_weights_apart, const Reporter& reporter) {
  for (const auto& file : model.files) file->require_unchanged();
  reporter.progress("optimizing", 0, 1);
  const ops::Signature signature =
      ops::resolve_signature(model, options.profiles, options.io_formats);
  ir::Graph graph = import_graph(model, signature, options, keeps_weights_apart, reporter);
  reporter.progress("optimizing", 0, 1);
  graph = quantize::quantize_layers(std::move(graph), model, options, reporter);
  graph = ir::everywhere(std::move(graph), [&](ir::Graph part) {
    return passes::assign_precision(std::move(part), passes::policy_of(options), reporter);
  });
  graph = passes::mark_in_place_outputs(std::move(graph), options.in_place_outputs);
  PortableModel portable = make_portable(graph, settle_profiles(graph, signature, reporter),
                                         options, keeps_weights_apart);
  portable.files = model.files;
  reporter.progress("optimizing", 1, 1);
  return portable;
}

/// Says where quantizing will change the results and bring no speed.
void warn_of_idle_quantization(const PortableModel& model, const backend::Backend& backend,
                               const Reporter& reporter) {
  const Quantization asked = model.options.quantize;
  if (asked == Quantization::none) return;
  const kernel::Target target = backend.target();
  const bool served = std::ranges::count(fast_quantizations(target), asked) > 0;
  const auto in_halves = [](const ir::Node& node) { return is_half(node.type.dtype); };
  if (!served) {
    reporter.log(
        LogLevel::warning,
        fmt::format("{} has no kernels for {}, so the engine computes its function in floats, "
                    "which is no faster",
                    backend.fingerprint(), to_string(asked)));
  } else if (target.vector_operands && std::ranges::none_of(model.graph.nodes, in_halves)) {
    reporter.log(
        LogLevel::warning,
        fmt::format("beside {}, the rest stays in fp32, which loses much or all of the gain on "
                    "a GPU; also ask for the precision fp16 or bf16",
                    to_string(asked)));
  }
}

/// The second half, up to the choice of tactics.
runtime::Variant lower(const PortableModel& model, const ops::SizeProfile& profile,
                       const backend::Backend& backend) {
  Sizes fixed;
  for (const auto& [name, size] : profile.min) {
    if (size == profile.max.at(name)) fixed[name] = size;
  }
  const auto specialize = [&](const ir::Graph& part) { return passes::specialize(part, fixed); };
  runtime::Variant variant =
      plan_variant(fixed.empty() ? model.graph : ir::everywhere(model.graph, specialize), backend,
                   model.keeps_weights_apart);
  variant.sizes = profile;
  name_layers(variant, model.graph.source_names);
  return variant;
}

std::vector<runtime::Port> ports_of(const ir::Graph& graph, const std::vector<ir::Port>& ports) {
  std::vector<runtime::Port> typed;
  typed.reserve(ports.size());
  for (const ir::Port& port : ports)
    typed.push_back({port.name, graph[port.node].type, port.overwrites});
  return typed;
}

std::vector<std::string> describe_ports(const ir::Graph& graph,
                                        const std::vector<ir::Port>& ports) {
  std::vector<std::string> texts;
  texts.reserve(ports.size());
  for (const ir::Port& port : ports) {
    texts.push_back(fmt::format("\"{}\" {}", port.name, to_string(graph[port.node].type)));
  }
  return texts;
}

void require_same_ports(const ir::Graph& built, const ir::Graph& given) {
  for (const auto side : {&ir::Graph::inputs, &ir::Graph::outputs}) {
    const std::vector<std::string> old_ports = describe_ports(built, built.*side);
    const std::vector<std::string> new_ports = describe_ports(given, given.*side);
    const auto [was, is] = std::ranges::mismatch(old_ports, new_ports);
    if (was == old_ports.end() && is == new_ports.end()) continue;
    fail(
        "{} {} is {} in the network, but {} in the engine; a refit changes only weights, so build "
        "a "
        "new engine",
        side == &ir::Graph::inputs ? "input" : "output", was - old_ports.begin(),
        is == new_ports.end() ? "missing" : *is, was == old_ports.end() ? "missing" : *was);
  }
}

void require_same_profiles(const std::vector<ops::SizeProfile>& built,
                           const std::vector<ops::SizeProfile>& given) {
  const auto range = [](const ops::SizeProfile& sizes) { return std::tie(sizes.min, sizes.max); };
  if (!std::ranges::equal(built, given, {}, range, range)) {
    fail("the network takes other sizes than the engine does; build a new engine");
  }
}

}  // namespace

ir::Graph import_graph(const onnx::Model& model, const ops::Signature& signature,
                       const BuildOptions& options, bool keeps_weights_apart,
                       const Reporter& reporter) {
  ir::Graph graph = ops::import_model(model, signature);
  graph = passes::pad_outputs(std::move(graph), options.padded_outputs, reporter);
  return ir::everywhere(std::move(graph), [&](ir::Graph part) {
    part = passes::recognize_norms(std::move(part));
    part = passes::recognize_attention(std::move(part));
    return passes::fold_batch_norms(std::move(part), keeps_weights_apart);
  });
}

std::shared_ptr<CompiledModel> compile(PortableModel portable, Tuning tuning,
                                       std::shared_ptr<backend::Backend> backend,
                                       const LoadOptions& options, WeightPolicy policy,
                                       const Guidance& guidance) {
  const Reporter reporter{options.log, options.progress};
  const MemoryBudget budget(*backend, options.memory_budget);
  auto model = std::make_shared<CompiledModel>();
  model->portable = std::move(portable);
  model->tuning = std::move(tuning);
  const ir::Graph& graph = model->portable.graph;
  runtime::Module& module = model->module;
  module = {std::move(backend), ports_of(graph, graph.inputs), ports_of(graph, graph.outputs),
            input_requirements(graph)};
  module.overlaps_layers = model->portable.options.overlap_layers;

  const std::vector<ops::SizeProfile>& profiles = model->portable.profiles;
  reporter.progress("fusing", 0, profiles.size());
  for (const ops::SizeProfile& profile : profiles) {
    module.variants.push_back(lower(model->portable, profile, *module.backend));
    reporter.progress("fusing", module.variants.size(), profiles.size());
  }
  const size_t least = fit_to_budget(module, graph, policy, budget).total();
  choose_tactics(*model, options, guidance, budget.bytes - least, reporter);
  const MemoryNeeds needs = fit_to_budget(module, graph, policy, budget);
  if (std::ranges::any_of(model->portable.sections, [](auto& each) { return is_lent(*each); })) {
    reporter.log(LogLevel::info, explain_choice(needs, budget));
  }

  model->portable.require_unchanged_files();
  const WeightBytes bytes = upload_weights(module, model->portable, needs.borrow, policy,
                                           budget.bytes - needs.activations, reporter);
  module.context_budget = budget.bytes - bytes.own;
  model->stats.weight_bytes = bytes.own + bytes.borrowed;
  model->stats.borrowed_bytes = bytes.borrowed;
  return model;
}

std::shared_ptr<const CompiledModel> build(const onnx::Model& model, const BuildOptions& options,
                                           Tuning known) {
  const Clock::time_point start = Clock::now();
  const Reporter reporter{options.log, options.progress};
  check_options(options);
  EngineFile earlier = options.reuse.empty() ? EngineFile{} : read_engine_file(options.reuse);
  auto backend = open_device(options.device, options.threads, reporter, options.memory_budget);
  const bool borrows =
      expects_to_borrow(model, options, backend->device(), {*backend, options.memory_budget});
  const auto compiled = with_location(model.origin, [&] {
    PortableModel portable = optimize(model, options, borrows, reporter);
    warn_of_idle_quantization(portable, *backend, reporter);
    // For the same graph, what the earlier engine knows of other devices holds too.
    if (!options.retune && portable.encoded == earlier.model.encoded) known.merge(earlier.tuning);
    return compile(std::move(portable), std::move(known), std::move(backend),
                   {.timing_cache = options.timing_cache,
                    .log = options.log,
                    .progress = options.progress,
                    .memory_budget = options.memory_budget},
                   options.weights,
                   {std::move(earlier.tuning), options.retune, options.timing_repeats, true});
  });
  compiled->stats.seconds = seconds_since(start);
  return compiled;
}

std::shared_ptr<const CompiledModel> load(const std::filesystem::path& path,
                                          const LoadOptions& options) {
  const Clock::time_point start = Clock::now();
  check_timing_cache_path(options.timing_cache);
  EngineFile file = read_engine_file(path);
  if (file.model.options.timing_only && !options.allow_timing_only) {
    fail(
        "{}: it was quantized with made-up ranges, so its results are wrong and it serves only for "
        "timing\n  rebuild it with a calibration, or load it all the same with --allow-timing-only "
        "or allow_timing_only",
        path.string());
  }
  auto backend = open_device(options.device, options.threads, {options.log, options.progress},
                             options.memory_budget);
  const auto compiled = with_location(path.string(), [&] {
    return compile(std::move(file.model), std::move(file.tuning), std::move(backend), options,
                   WeightPolicy::automatic);
  });
  compiled->stats.seconds = seconds_since(start);
  return compiled;
}

std::shared_ptr<const CompiledModel> refit(const CompiledModel& built, const onnx::Model& model,
                                           const RefitOptions& options) {
  const Clock::time_point start = Clock::now();
  const PortableModel& old = built.portable;
  const auto compiled = with_location("refitting from " + model.origin, [&] {
    PortableModel portable =
        optimize(model, old.options, old.keeps_weights_apart, {options.log, options.progress});
    require_same_ports(old.graph, portable.graph);
    require_same_profiles(old.profiles, portable.profiles);
    return compile(std::move(portable), built.tuning, built.module.backend,
                   {.tune = TunePolicy::never,
                    .log = options.log,
                    .progress = options.progress,
                    .memory_budget = options.memory_budget},
                   options.weights);
  });
  compiled->stats.seconds = seconds_since(start);
  return compiled;
}

}  // namespace burnish::builder
