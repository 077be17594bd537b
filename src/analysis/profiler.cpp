#include "analysis/profiler.h"

#include <algorithm>
#include <numeric>

#include "analysis/benchmark.h"
#include "api/access.h"
#include "burnish/inspect.h"
#include "core/fail.h"
#include "kernel/work.h"

namespace burnish::analysis {
namespace {

/// Unlike the median, it does not stick to the ticks of a coarse clock.
double middle_mean(std::vector<double> samples) {
  std::ranges::sort(samples);
  const auto quarter = std::ssize(samples) / 4;
  return std::accumulate(samples.begin() + quarter, samples.end() - quarter, 0.0) /
         static_cast<double>(std::ssize(samples) - 2 * quarter);
}

double flops_ceiling(const kernel::Problem& problem, const Ceilings& ceilings) {
  const kernel::Product* product = problem.any_product();
  if (product == nullptr && problem.attention() == nullptr) return ceilings.fp32;
  const DType dtype = product != nullptr ? product->dtype : problem.dtype();
  if (size_of(dtype) < 4) return size_of(dtype) == 1 ? ceilings.int8 : ceilings.fp16;
  return product != nullptr && product->tf32 ? ceilings.tf32 : ceilings.fp32;
}

Facts facts_of(const CompiledModel& model, const BenchmarkResult& benchmarked) {
  const backend::Backend& backend = *model.module.backend;
  const BuildOptions& options = model.portable.options;
  Facts facts = backend.hardware();
  facts.emplace_back("Runtime", "Burnish " + version());
  if (!model.portable.producer.empty())
    facts.emplace_back("Built by", "Burnish " + model.portable.producer);
  // Which libraries are loaded depends on the tactics, so those that it was tuned with say more.
  for (const auto& entry : backend.software()) {
    if (entry.first == "Driver") facts.push_back(entry);
  }
  const auto tuned = model.tuning.software.find(backend.fingerprint());
  for (const auto& [name, text] : tuned == model.tuning.software.end() ? Facts{} : tuned->second)
    facts.emplace_back("Tuned with " + name, text);
  facts.emplace_back(
      "Precision",
      to_string(options.precision) +
          (options.quantize == Quantization::none ? "" : " with " + to_string(options.quantize)));
  for (const auto& [name, shape] : benchmarked.shapes)
    facts.emplace_back("Input " + name, to_string(shape));
  facts.emplace_back("Streams", std::to_string(benchmarked.streams));
  return facts;
}

}  // namespace

/// Calls that are timed together: a segment at one shape, or one call of a plugin.
struct Profiler::Stretch {
  struct Call {
    const void* layer;
    const kernel::Problem* problem = nullptr;
    const runtime::Layer* choice = nullptr;
    kernel::Work work{};
  };

  std::vector<Call> calls;
  std::unique_ptr<backend::Executable> executable;
  std::unique_ptr<backend::Stopwatch> stopwatch;
  /// The run that each of its executions was part of, since its times were last taken.
  std::vector<size_t> runs;
};

class Profiler::Recorder final : public backend::Executable {
 public:
  Recorder(Profiler& profiler, std::shared_ptr<Stretch> stretch)
      : profiler_(profiler), stretch_(std::move(stretch)) {}

  void run(std::span<void* const> ports, backend::Stream stream) override {
    if (stretch_->runs.empty()) profiler_.stretches_.push_back(stretch_);
    stretch_->runs.push_back(profiler_.runs_);
    stretch_->executable->run(ports, stream);
  }

 private:
  Profiler& profiler_;
  std::shared_ptr<Stretch> stretch_;
};

Profiler::Profiler(std::shared_ptr<const CompiledModel> model, const BenchmarkOptions& options)
    : model_(std::move(model)),
      seconds_needed_(options.seconds / 3),
      runs_needed_(std::max<size_t>(options.iterations, 1)) {
  BenchmarkOptions alone = options;
  alone.transfers = false;
  rig_ = std::make_unique<Rig>(builder::module_of(model_), alone, static_cast<Probe*>(this));
  variant_ = rig_->variant();
  while (runs_ < 2) measure();
  for (elapsed_ = 0; elapsed_ < options.warmup_seconds;) measure();
  tallies_.clear();
  runs_ = 0;
  elapsed_ = 0;
}

Profiler::~Profiler() = default;

std::unique_ptr<backend::Executable> Profiler::link(const runtime::SegmentCalls& calls) {
  auto stretch = std::make_shared<Stretch>();
  for (const auto& [position, choice] : calls.steps) {
    const kernel::Step& step = calls.segment.program.steps[position];
    stretch->calls.push_back(
        {&step, &step.problem, choice, kernel::work_of(step.problem, calls.sizes)});
  }
  backend::LinkOptions options = calls.options;
  options.timed = true;
  stretch->executable = model_->module.backend->link(calls.calls, calls.sizes, options);
  return std::make_unique<Recorder>(*this, std::move(stretch));
}

void Profiler::call_plugin(const runtime::CallPlugin& plugin, backend::Stream stream,
                           const std::function<void()>& call) {
  auto stretch = std::make_shared<Stretch>(
      Stretch{{{&plugin}}, nullptr, model_->module.backend->create_stopwatch(true), {runs_}});
  stretch->stopwatch->mark(stream);
  call();
  stretch->stopwatch->mark(stream);
  stretches_.push_back(std::move(stretch));
}

Profiler::Tally& Profiler::add_time(const void* layer, size_t run, double milliseconds) {
  Tally& tally = tallies_[layer];
  tally.milliseconds.resize(runs_);
  tally.milliseconds[run] += milliseconds;
  ++tally.calls;
  return tally;
}

void Profiler::measure() {
  constexpr size_t kLongestBurst = 32;
  constexpr double kBurstSeconds = 0.05;
  const Clock::time_point start = Clock::now();
  std::vector<RunTimes> ignored;
  for (size_t burst = 0; burst < kLongestBurst; ++burst) {
    rig_->enqueue();
    ++runs_;
    rig_->collect(ignored, 2);
    const double spent = seconds_since(start);
    if (spent > kBurstSeconds || (runs_ >= runs_needed_ && elapsed_ + spent >= seconds_needed_))
      break;
  }
  rig_->collect(ignored);
  for (const std::shared_ptr<Stretch>& stretch : std::exchange(stretches_, {})) {
    const std::vector<double> times =
        stretch->stopwatch ? stretch->stopwatch->laps(1) : stretch->executable->take_times();
    auto time = times.begin();
    for (const size_t run : std::exchange(stretch->runs, {})) {
      for (const Stretch::Call& call : stretch->calls) {
        Tally& tally = add_time(call.layer, run, *time++);
        tally.flops += call.work.flops;
        tally.bytes += call.work.bytes;
        tally.problem = call.problem;
        if (call.choice != nullptr) tally.tactic = call.choice->tactic;
      }
    }
  }
  elapsed_ += seconds_since(start);
}

bool Profiler::is_complete() const {
  constexpr size_t kPlenty = 5000;
  return runs_ >= runs_needed_ && (elapsed_ >= seconds_needed_ || runs_ >= kPlenty);
}

void Profiler::report(const Reporter& reporter) const {
  const auto total = static_cast<size_t>(1e3 * seconds_needed_) + 1;
  reporter.progress(
      "profiling", is_complete() ? total : std::min(static_cast<size_t>(1e3 * elapsed_), total - 1),
      total);
}

RunProfile Profiler::result(const BenchmarkResult& benchmarked) const {
  const Distribution& compute = benchmarked.compute;
  RunProfile profile{
      .facts = facts_of(*model_, benchmarked),
      .flags = to_flags(model_->portable.options),
      .compute = ComputeTime{compute.median,
                             std::min(compute.median - compute.min, compute.p90 - compute.median),
                             benchmarked.iterations},
      .ceilings = model_->module.backend->ceilings(),
      .layer_iterations = runs_,
      .warnings = benchmarked.warnings};
  const auto runs = static_cast<double>(runs_);
  // A layer that never ran, as in a branch that was not taken, is left out.
  std::map<size_t, size_t> positions;
  const std::vector<PlannedLayer> planned = list_layers(*model_, variant_);
  for (size_t i = 0; i < planned.size(); ++i) {
    const auto found = tallies_.find(planned[i].identity);
    if (found == tallies_.end()) continue;
    const LayerInfo& info = planned[i].info;
    const Tally& tally = found->second;
    std::vector<double> times = tally.milliseconds;
    times.resize(runs_);
    const Distribution all = summarize(times);
    LayerTime layer{.name = info.name,
                    .sources = info.sources,
                    .is_reformat = info.is_reformat,
                    .kind = info.kind,
                    .tactic = tally.tactic.empty() ? info.tactic : tally.tactic,
                    .precision = to_string(info.dtype),
                    .ms = middle_mean(times),
                    .mean_ms = all.mean,
                    .median_ms = all.median,
                    .calls = tally.calls / runs,
                    .flops = tally.flops / runs,
                    .bytes = tally.bytes / runs};
    if (const kernel::Problem* problem = tally.problem) {
      const double most = flops_ceiling(*problem, profile.ceilings);
      if (most > 0 && profile.ceilings.bytes > 0)
        layer.floor_ms = 1e3 * std::max(layer.flops / most, layer.bytes / profile.ceilings.bytes);
      if (problem->any_product() != nullptr && problem->any_product()->tf32)
        layer.precision = "tf32";
    }
    for (const size_t producer : info.producers) {
      if (positions.contains(producer)) layer.producers.push_back(positions[producer]);
    }
    positions[i] = profile.layers.size();
    profile.layers.push_back(std::move(layer));
  }
  return profile;
}

}  // namespace burnish::analysis

namespace burnish {

std::map<std::string, Shape> input_shapes(const Engine& engine, const BenchmarkOptions& options) {
  return analysis::input_shapes(ApiAccess::model(engine)->module, options);
}

RunProfile profile_engine(const Engine& engine, const BenchmarkOptions& options,
                          const BenchmarkResult& benchmarked) {
  analysis::Profiler profiler(ApiAccess::model(engine), options);
  const Reporter reporter{{}, options.progress};
  while (!profiler.is_complete()) {
    profiler.measure();
    profiler.report(reporter);
  }
  return profiler.result(benchmarked);
}

RunProfile profile_engine(const Engine& engine, const BenchmarkOptions& options) {
  return profile_engine(engine, options, benchmark(engine, options));
}

}  // namespace burnish
