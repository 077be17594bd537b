#include "builder/pipeline.h"

#include <algorithm>
#include <chrono>
#include <system_error>

#include "builder/device_choice.h"
#include "builder/engine_file.h"
#include "builder/planner.h"
#include "builder/sections.h"
#include "builder/timing_cache.h"
#include "builder/tuner.h"
#include "builder/tuning_sizes.h"
#include "builder/weight_upload.h"
#include "core/fail.h"
#include "ir/scopes.h"
#include "ops/import.h"
#include "passes/pad_outputs.h"
#include "passes/passes.h"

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
  constexpr int kHighestLevel = 5;
  if (options.optimization_level < 0 || options.optimization_level > kHighestLevel) {
    fail("the optimization level is {}; use 0 to {}", options.optimization_level, kHighestLevel);
  }
  for (const std::string& library : options.disabled_libraries) {
    if (library != "cublaslt" && library != "cudnn") {
      fail("\"{}\" is not a library that can be disabled; use cublaslt or cudnn", library);
    }
  }
  check_timing_cache_path(options.timing_cache);
}

/// The first half: nothing here depends on the device.
PortableModel optimize(const onnx::Model& model, const BuildOptions& options,
                       const Reporter& reporter) {
  const ops::Signature signature =
      ops::resolve_signature(model, options.profiles, options.io_formats);
  ir::Graph graph = ops::import_model(model, signature);
  graph = passes::pad_outputs(std::move(graph), options.padded_outputs, reporter);
  graph = ir::everywhere(std::move(graph), [&](ir::Graph part) {
    part = passes::recognize_norms(std::move(part));
    part = passes::recognize_attention(std::move(part));
    part = passes::fold_batch_norms(std::move(part));
    return passes::assign_precision(std::move(part), {options.precision, options.layer_precisions},
                                    reporter);
  });
  PortableModel portable =
      make_portable(graph, settle_profiles(graph, signature, reporter), options);
  portable.files = model.files;
  return portable;
}

/// The second half, up to the choice of tactics.
runtime::Variant lower(const ir::Graph& graph, const ops::SizeProfile& profile,
                       const backend::Backend& backend) {
  Sizes fixed;
  for (const auto& [name, size] : profile.min) {
    if (size == profile.max.at(name)) fixed[name] = size;
  }
  const auto specialize = [&](const ir::Graph& part) { return passes::specialize(part, fixed); };
  runtime::Variant variant = fixed.empty()
                                 ? plan_variant(graph, backend)
                                 : plan_variant(ir::everywhere(graph, specialize), backend);
  variant.sizes = profile;
  return variant;
}

std::vector<runtime::Port> ports_of(const ir::Graph& graph, const std::vector<ir::Port>& ports) {
  std::vector<runtime::Port> typed;
  typed.reserve(ports.size());
  for (const ir::Port& port : ports) typed.push_back({port.name, graph[port.node].type});
  return typed;
}

/// A layer that waits for the tuner's choice.
struct Request {
  std::vector<runtime::Layer>* layers = nullptr;
  size_t number = 0;
  int64_t work = 0;
};

/// Sizes that are guessed, or spread over a range, may be ones that the model would refuse. A
/// kernel must never run at those, so the first of `points` is then not timed and the others are
/// left out.
void request_layers(runtime::Segment& segment, const std::vector<Sizes>& points,
                    const ir::SourceNames& names, Tuner& tuner, std::vector<Request>& requests) {
  const std::vector<kernel::Step>& steps = segment.program.steps;
  segment.layers.resize(steps.size());
  for (const Sizes& sizes : points) {
    const bool first = &sizes == points.data();
    const bool valid = std::ranges::all_of(segment.assumptions,
                                           [&](const auto& each) { return each.holds(sizes); });
    for (size_t i = 0; i < steps.size(); ++i) {
      const kernel::Problem& problem = steps[i].problem;
      const bool timed = valid && std::ranges::all_of(problem.slots, [&](const kernel::Slot& slot) {
                           return evaluate(slot.elements, sizes) > 0;
                         });
      if (!first && (!timed || problem.symbols().empty())) continue;
      requests.push_back({&segment.layers[i],
                          tuner.add(problem, sizes, names.first_of(steps[i].sources), timed),
                          evaluate(problem.slots[problem.written_slot()].elements, sizes)});
    }
  }
}

void choose_tactics(CompiledModel& model, const LoadOptions& options, const Reporter& reporter) {
  const bool cached = !options.timing_cache.empty();
  Tuning known = cached ? read_timing_cache(options.timing_cache, reporter) : Tuning{};
  known.merge(model.tuning);
  backend::Backend& backend = *model.module.backend;
  Tuner tuner(backend, model.portable.search, options.tune, known, reporter);
  const ir::Graph& graph = model.portable.graph;
  std::vector<Request> requests;
  for (runtime::Variant& variant : model.module.variants) {
    std::vector<Sizes> points = backend.target().tunes_across_ranges
                                    ? spread_over(variant.sizes)
                                    : std::vector{variant.sizes.opt};
    for (Sizes& sizes : points) sizes = with_typical_sizes(graph, std::move(sizes));
    for (runtime::Segment& segment : variant.segments) {
      request_layers(segment, points, graph.source_names, tuner, requests);
    }
  }
  try {
    tuner.run();
  } catch (...) {
    if (cached) update_timing_cache(options.timing_cache, tuner.chosen(), {});
    throw;
  }
  if (cached) update_timing_cache(options.timing_cache, tuner.chosen(), reporter);

  for (const Request& request : requests) {
    const Choice& choice = tuner.choice(request.number);
    request.layers->push_back({choice.routine, choice.tactic, choice.microseconds, request.work});
  }
  model.tuning.merge(tuner.chosen());
  model.stats.tactics_timed = tuner.tactics_timed();
  model.stats.kernels_compiled = tuner.kernels_compiled();
}

}  // namespace

std::shared_ptr<CompiledModel> compile(PortableModel portable, Tuning tuning,
                                       std::shared_ptr<backend::Backend> backend,
                                       const LoadOptions& options) {
  const Reporter reporter{options.log, options.progress};
  auto model = std::make_shared<CompiledModel>();
  model->portable = std::move(portable);
  model->tuning = std::move(tuning);
  const ir::Graph& graph = model->portable.graph;
  runtime::Module& module = model->module;
  module = {std::move(backend), ports_of(graph, graph.inputs), ports_of(graph, graph.outputs),
            input_requirements(graph)};

  for (const ops::SizeProfile& profile : model->portable.profiles) {
    module.variants.push_back(lower(graph, profile, *module.backend));
  }
  choose_tactics(*model, options, reporter);
  model->portable.require_unchanged_files();
  model->stats.weight_bytes = upload_weights(module, reporter);
  return model;
}

std::shared_ptr<const CompiledModel> build(const onnx::Model& model, const BuildOptions& options) {
  const Clock::time_point start = Clock::now();
  const Reporter reporter{options.log, options.progress};
  check_options(options);
  auto backend = open_device(options.device, options.threads, reporter);
  for (const auto& file : model.files) file->require_unchanged();
  reporter.progress("optimizing", 0, 1);
  PortableModel portable =
      with_location(model.origin, [&] { return optimize(model, options, reporter); });
  reporter.progress("optimizing", 1, 1);
  const auto compiled = with_location(model.origin, [&] {
    return compile(
        std::move(portable), {}, std::move(backend),
        {.timing_cache = options.timing_cache, .log = options.log, .progress = options.progress});
  });
  compiled->stats.seconds = seconds_since(start);
  return compiled;
}

std::shared_ptr<const CompiledModel> load(const std::filesystem::path& path,
                                          const LoadOptions& options) {
  const Clock::time_point start = Clock::now();
  check_timing_cache_path(options.timing_cache);
  EngineFile file = read_engine_file(path);
  auto backend = open_device(options.device, options.threads, {options.log, options.progress});
  const auto compiled = with_location(path.string(), [&] {
    return compile(std::move(file.model), std::move(file.tuning), std::move(backend), options);
  });
  compiled->stats.seconds = seconds_since(start);
  return compiled;
}

}  // namespace burnish::builder
