#include "analysis/benchmark.h"

#include <algorithm>
#include <cmath>
#include <future>
#include <numeric>
#include <span>
#include <thread>

#include "core/fail.h"

namespace burnish::analysis {
namespace {

/// Progress is reported between slices, and never while a run is being timed.
constexpr double kSliceSeconds = 0.25;

void pause(double seconds) {
  if (seconds > 0) std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
}

std::vector<double> spans(std::span<const RunTimes> runs, double RunTimes::* from,
                          double RunTimes::* to) {
  std::vector<double> times;
  for (const RunTimes& run : runs) times.push_back(run.*to - run.*from);
  return times;
}

std::vector<double> compute_times(std::span<const RunTimes> runs) {
  return spans(runs, &RunTimes::compute_start, &RunTimes::compute_end);
}

std::optional<std::string> instability(const BenchmarkResult& result) {
  constexpr size_t kFewestRuns = 8;
  constexpr double kLargestChange = 0.05;
  if (result.runs.size() < kFewestRuns) return std::nullopt;
  const std::span runs(result.runs);
  const double early = summarize(compute_times(runs.first(runs.size() / 3))).median;
  const double late = summarize(compute_times(runs.last(runs.size() / 3))).median;
  if (std::abs(late - early) > kLargestChange * result.compute.median)
    return fmt::format("the compute time moved from {:.4g} to {:.4g} ms meanwhile", early, late);
  // Streams take turns on the device, so their times vary by design.
  if (result.streams > 1) return std::nullopt;
  std::vector<double> times = compute_times(runs);
  std::ranges::sort(times);
  const double low = times[times.size() / 4];
  const double high = times[times.size() * 3 / 4];
  if (high - low <= kLargestChange * result.compute.median) return std::nullopt;
  return fmt::format("the middle half of the compute times spans {:.4g} to {:.4g} ms", low, high);
}

void report(const Reporter& reporter, const char* phase, double done, double total) {
  reporter.progress(phase, static_cast<size_t>(std::min(done, total) * 1e3),
                    static_cast<size_t>(total * 1e3));
}

}  // namespace

Distribution summarize(std::vector<double> samples) {
  if (samples.empty()) return {};
  std::ranges::sort(samples);
  const size_t count = samples.size();
  const auto percentile = [&](size_t percent) { return samples[(count * percent + 99) / 100 - 1]; };
  const double mean =
      std::accumulate(samples.begin(), samples.end(), 0.0) / static_cast<double>(count);
  return {.min = samples.front(),
          .mean = std::clamp(mean, samples.front(), samples.back()),
          .median = (samples[(count - 1) / 2] + samples[count / 2]) / 2,
          .p90 = percentile(90),
          .p95 = percentile(95),
          .p99 = percentile(99),
          .max = samples.back()};
}

std::vector<std::string> warnings_of(const BenchmarkResult& result, bool on_gpu,
                                     const BenchmarkOptions& options,
                                     const std::optional<std::string>& host_step) {
  constexpr double kBusyHost = 0.8;
  std::vector<std::string> warnings;
  if (const std::optional<std::string> why = instability(result)) {
    warnings.push_back(
        fmt::format("the result is unstable: {}; stop other work on the {}, or warm up for longer",
                    *why, on_gpu ? "GPU, lock its clocks" : "machine"));
  }
  if (!on_gpu) return warnings;
  const double compute = result.compute.median;
  const auto served = static_cast<double>(options.thread_per_stream ? 1 : result.streams);
  if (result.enqueue.median * served > kBusyHost * compute) {
    const std::string remedy =
        host_step ? fmt::format("node \"{}\" makes the host wait for the GPU", *host_step)
        : !options.cuda_graph ? "use a CUDA graph"
        : served > 1          ? "give each stream a thread"
                              : "use a larger batch";
    warnings.push_back(fmt::format(
        "the result is bound by enqueue, which takes the host {:.4g} ms beside {:.4g} ms of "
        "compute, so the GPU may be idle; {}",
        result.enqueue.median, compute, remedy));
  }
  if (result.host_to_device.median + result.device_to_host.median > compute) {
    warnings.push_back(fmt::format(
        "the result is bound by transfers, which take {:.4g} ms to the GPU and {:.4g} ms back, "
        "beside {:.4g} ms of compute; keep the data on the GPU, pass it in a smaller type, or "
        "measure without transfers",
        result.host_to_device.median, result.device_to_host.median, compute));
  }
  return warnings;
}

Benchmark::Benchmark(const std::shared_ptr<const runtime::Module>& module,
                     const BenchmarkOptions& options)
    : module_(module), options_(options) {
  input_shapes(*module, options);
  while (lanes_.size() < options.streams)
    lanes_.push_back({std::make_unique<Rig>(module, options)});
  variant_ = lanes_.front().rig->variant();
  pause(options.delay_seconds);
  // The first runs plan memory and capture the launches, so even no warm-up does those.
  for (int run = 0; run < 2; ++run) run_slice(0, 0, 0);
  // Enough to keep a GPU busy, but too few to fill its queue, which would make `enqueue` block.
  constexpr double kBacklogMilliseconds = 2;
  const RunTimes& last = lanes_.front().runs.back();
  if (options.idle_seconds == 0) {
    backlog_ = static_cast<size_t>(std::clamp(kBacklogMilliseconds / (last.end - last.start), 1.0,
                                              options.cuda_graph ? 16.0 : 2.0));
  }
  const Reporter reporter{{}, options.progress};
  for (elapsed_ = 0; elapsed_ < options.warmup_seconds;) {
    report(reporter, "warming up", elapsed_, options.warmup_seconds);
    run_slice(kSliceSeconds, options.warmup_seconds, 0);
  }
  warmup_runs_ = restart();
}

size_t Benchmark::restart() {
  size_t count = 0;
  const Clock::time_point origin = Clock::now();
  for (Lane& lane : lanes_) {
    count += std::exchange(lane.started, 0);
    lane.runs.clear();
    lane.rig->set_clock(origin);
  }
  elapsed_ = 0;
  return count;
}

void Benchmark::run_slice(double seconds, double seconds_needed, size_t runs_needed) {
  const Clock::time_point start = Clock::now();
  const auto drive = [&](std::span<Lane> lanes) {
    double spent = 0;
    do {
      for (Lane& lane : lanes) {
        lane.rig->collect(lane.runs, backlog_);
        if (lane.started++ > 0) pause(options_.idle_seconds);
        lane.rig->enqueue();
      }
      spent = seconds_since(start);
    } while (spent < seconds &&
             (elapsed_ + spent < seconds_needed || lanes.front().started < runs_needed));
    for (Lane& lane : lanes) lane.rig->collect(lane.runs);
  };
  const bool threaded = options_.thread_per_stream || module_->backend->device() == Device::cpu();
  std::vector<std::future<void>> others;
  for (size_t i = 1; threaded && i < lanes_.size(); ++i)
    others.push_back(std::async(std::launch::async, drive, std::span(lanes_).subspan(i, 1)));
  drive(std::span(lanes_).first(threaded ? 1 : lanes_.size()));
  for (std::future<void>& other : others) other.get();
  elapsed_ += seconds_since(start);
}

double Benchmark::measure(double seconds) {
  const std::vector<RunTimes>& runs = lanes_.front().runs;
  const size_t before = runs.size();
  run_slice(seconds, options_.seconds, options_.iterations);
  return summarize(compute_times(std::span(runs).subspan(before))).median;
}

bool Benchmark::is_complete() const {
  return elapsed_ >= options_.seconds && std::ranges::all_of(lanes_, [&](const Lane& lane) {
           return lane.started >= std::max<size_t>(options_.iterations, 1);
         });
}

BenchmarkResult Benchmark::result() const {
  std::vector<RunTimes> runs;
  for (const Lane& lane : lanes_) runs.insert(runs.end(), lane.runs.begin(), lane.runs.end());
  std::ranges::sort(runs, {}, &RunTimes::start);
  using T = RunTimes;
  BenchmarkResult result{.iterations = runs.size(),
                         .throughput = static_cast<double>(runs.size()) / elapsed_,
                         .latency = summarize(spans(runs, &T::start, &T::end)),
                         .enqueue = summarize(spans(runs, &T::enqueue_start, &T::enqueue_end)),
                         .host_to_device = summarize(spans(runs, &T::start, &T::compute_start)),
                         .compute = summarize(compute_times(runs)),
                         .device_to_host = summarize(spans(runs, &T::compute_end, &T::end)),
                         .shapes = input_shapes(*module_, options_),
                         .streams = lanes_.size(),
                         .seconds = elapsed_,
                         .warmup_iterations = warmup_runs_,
                         .runs = std::move(runs)};
  result.warnings = warnings_of(result, module_->backend->device() != Device::cpu(), options_,
                                module_->variants[variant_].plan.host_step);
  return result;
}

BenchmarkResult benchmark(const std::shared_ptr<const runtime::Module>& module,
                          const BenchmarkOptions& options) {
  Benchmark benchmark(module, options);
  const Reporter reporter{{}, options.progress};
  while (!benchmark.is_complete()) {
    benchmark.measure(kSliceSeconds);
    report(reporter, "measuring", benchmark.elapsed(), options.seconds);
  }
  return benchmark.result();
}

}  // namespace burnish::analysis
