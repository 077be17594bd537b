#include "analysis/benchmark.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <numeric>

#include "core/fail.h"
#include "core/reporter.h"
#include "core/tensor.h"
#include "core/text.h"
#include "runtime/session.h"

namespace burnish::analysis {
namespace {

using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

void check_options(const runtime::Module& module, const BenchmarkOptions& options) {
  for (const double seconds : {options.seconds, options.warmup_seconds}) {
    if (!std::isfinite(seconds) || seconds < 0) {
      fail("a benchmark cannot last {} seconds; give a duration of 0 or more", seconds);
    }
  }
  const std::vector<std::string> names = runtime::names_of(module.inputs);
  const auto require_input = [&](const std::string& name) {
    if (std::ranges::count(names, name) > 0) return;
    fail("the engine has no input \"{}\"; its inputs are {}", name, quoted_list(names));
  };
  for (const auto& entry : options.inputs) require_input(entry.first);
  for (const auto& entry : options.shapes) require_input(entry.first);
}

/// The shapes that were given. The other inputs agree with them, and are else at a profile's `opt`.
std::map<std::string, Shape> input_shapes(const runtime::Module& module,
                                          const BenchmarkOptions& options) {
  std::map<std::string, Shape> shapes = options.shapes;
  for (const auto& [name, view] : options.inputs) shapes[name] = view.shape;
  Sizes sizes;
  for (const runtime::Port& port : module.inputs) {
    const auto given = shapes.find(port.name);
    if (given == shapes.end() || given->second.size() != port.type.shape.size()) continue;
    for (size_t axis = 0; axis < port.type.shape.size(); ++axis) {
      const Dim size = port.type.shape[axis];
      if (!size.is_constant()) sizes.emplace(size.name(), given->second[axis]);
    }
  }
  const auto fitting = std::ranges::find_if(
      module.variants, [&](const auto& variant) { return runtime::fits(variant.sizes, sizes); });
  const Sizes& opt = (fitting == module.variants.end() ? module.variants[0] : *fitting).sizes.opt;
  sizes.insert(opt.begin(), opt.end());
  for (const runtime::Port& port : module.inputs) {
    shapes.try_emplace(port.name, evaluate(port.type.shape, sizes));
  }
  return shapes;
}

struct Samples {
  std::vector<double> enqueue;
  std::vector<double> host_to_device;
  std::vector<double> compute;
  std::vector<double> device_to_host;
  size_t runs = 0;  ///< Those that only fill the queue included.
};

/// A session on a stream of its own, with every port in device memory and mirrored in pinned
/// memory.
class Rig {
 public:
  Rig(const std::shared_ptr<const runtime::Module>& module, const BenchmarkOptions& options,
      const std::map<std::string, Shape>& shapes)
      : backend_(*module->backend),
        on_gpu_(backend_.device().kind != Device::Kind::cpu),
        transfers_(options.transfers && on_gpu_),
        stream_(backend_.create_stream()),
        stopwatch_(backend_.create_stopwatch()),
        session_(module) {
    // A shape that the engine refuses should say so, and not first run out of memory.
    char placeholder = 0;
    for (const runtime::Port& port : module->inputs) {
      const auto given = options.inputs.find(port.name);
      session_.bind(port.name,
                    given != options.inputs.end()
                        ? given->second
                        : TensorView{&placeholder, port.type.dtype, shapes.at(port.name)});
    }
    for (const runtime::Port& port : module->outputs) {
      const Shape& shape = session_.output_shape(port.name);
      if (port.overwrites >= 0) continue;
      if (runtime::depends_on_data(shape)) {
        unsized_outputs_.push_back({port.name});
        continue;
      }
      outputs_.push_back(mirror(port.type.dtype, shape));
      session_.bind_output(port.name, outputs_.back().device);
    }
    for (const runtime::Port& port : module->inputs) add_input(port, shapes.at(port.name), options);
    for (const runtime::Port& port : module->outputs) {
      if (port.overwrites >= 0) inputs_[port.overwrites].is_state = true;
    }
  }

  /// Queues `count` runs back to back, and waits for them.
  void run(size_t count, Samples& samples) {
    void* const stream = stream_.get();
    // Behind an untimed run, the first timed one does not count the time that its launch takes.
    if (on_gpu_) {
      copy_inputs();
      session_.enqueue(stream);
      copy_outputs();
      ++samples.runs;
    }
    stopwatch_->mark(stream);
    for (size_t i = 0; i < count; ++i) {
      copy_inputs();
      if (transfers_) stopwatch_->mark(stream);
      const Clock::time_point start = Clock::now();
      session_.enqueue(stream);
      samples.enqueue.push_back(seconds_since(start) * 1e3);
      stopwatch_->mark(stream);
      copy_outputs();
      if (transfers_) stopwatch_->mark(stream);
    }
    const std::vector<double> laps = stopwatch_->laps();
    for (auto lap = laps.begin(); lap != laps.end();) {
      samples.host_to_device.push_back(transfers_ ? *lap++ : 0);
      samples.compute.push_back(*lap++);
      samples.device_to_host.push_back(transfers_ ? *lap++ : 0);
    }
    samples.runs += count;
  }

 private:
  struct Mirror {
    TensorView host;
    TensorView device;
    bool is_state = false;  ///< Then it stays on the device from run to run.
  };

  /// An output whose size depends on data, and the pinned memory that it is copied to.
  struct Unsized {
    std::string name;
    runtime::Memory host;
  };

  Mirror mirror(DType dtype, const Shape& shape) {
    const size_t bytes = std::max<size_t>(element_count(shape) * size_of(dtype), 1);
    Mirror made{{nullptr, dtype, shape}, {nullptr, dtype, shape, {}, backend_.device()}};
    made.device.data = memory_.emplace_back(backend_.allocate(bytes)).get();
    if (transfers_) made.host.data = memory_.emplace_back(backend_.allocate_pinned(bytes)).get();
    return made;
  }

  void add_input(const runtime::Port& port, const Shape& shape, const BenchmarkOptions& options) {
    const auto seed = static_cast<std::uint32_t>(inputs_.size());
    const Mirror& input = inputs_.emplace_back(mirror(port.type.dtype, shape));
    const auto given = options.inputs.find(port.name);
    const bool random = given == options.inputs.end();
    const Tensor values = random ? random_tensor(port.type.dtype, shape, seed) : Tensor();
    copy(random ? values.view() : given->second, input.device);
    if (transfers_) copy(input.device, input.host);
    backend_.synchronize(stream_.get());
    session_.bind(port.name, input.device);
  }

  void copy(const TensorView& source, const TensorView& target) {
    if (element_count(source.shape) > 0) backend_.copy(source, target, stream_.get());
  }

  void copy_inputs() {
    if (!transfers_) return;
    for (const Mirror& input : inputs_) {
      if (!input.is_state) copy(input.host, input.device);
    }
  }

  void copy_outputs() {
    if (!transfers_) return;
    for (const Mirror& output : outputs_) copy(output.device, output.host);
    for (auto& [name, host] : unsized_outputs_) {
      const TensorView& result = session_.output(name);
      const size_t bytes = std::max<size_t>(element_count(result.shape) * size_of(result.dtype), 1);
      if (!host.holds(bytes)) host = {memory_.emplace_back(backend_.allocate_pinned(bytes)), bytes};
      copy(result, {host.data.get(), result.dtype, result.shape});
    }
  }

  backend::Backend& backend_;
  bool on_gpu_;
  bool transfers_;
  std::shared_ptr<void> stream_;
  std::unique_ptr<backend::Stopwatch> stopwatch_;
  std::vector<std::shared_ptr<void>> memory_;
  std::vector<Mirror> inputs_;
  std::vector<Mirror> outputs_;
  std::vector<Unsized> unsized_outputs_;
  runtime::Session session_;
};

/// How many runs to queue at once: enough to keep the device busy, but too few to fill its queue,
/// which would make `enqueue` block.
size_t burst_length(double run_seconds, double seconds_left, size_t runs_left) {
  constexpr double kBurstSeconds = 0.1;
  constexpr double kLongest = 64;
  const double pace = std::max(run_seconds, 1e-9);
  const double wanted = std::max(std::ceil(seconds_left / pace), static_cast<double>(runs_left));
  return static_cast<size_t>(std::clamp(std::min(wanted, kBurstSeconds / pace), 1.0, kLongest));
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

BenchmarkResult benchmark(const std::shared_ptr<const runtime::Module>& module,
                          const BenchmarkOptions& options) {
  check_options(*module, options);
  const std::map<std::string, Shape> shapes = input_shapes(*module, options);
  Rig rig(module, options, shapes);
  const Reporter reporter{{}, options.progress};
  const auto report = [&](const char* phase, double done, double total) {
    reporter.progress(phase, static_cast<size_t>(std::min(done, total) * 1e3),
                      static_cast<size_t>(total * 1e3));
  };

  // The first runs plan memory and capture the launches, so even no warm-up does those.
  Samples warmup;
  rig.run(1, warmup);
  const Clock::time_point warmup_start = Clock::now();
  do {
    report("warming up", seconds_since(warmup_start), options.warmup_seconds);
    rig.run(1, warmup);
  } while (seconds_since(warmup_start) < options.warmup_seconds);
  const double run_seconds =
      (warmup.host_to_device.back() + warmup.compute.back() + warmup.device_to_host.back()) / 1e3;

  Samples samples;
  const size_t least = std::max<size_t>(options.iterations, 1);
  double elapsed = 0;
  while (samples.compute.size() < least || elapsed < options.seconds) {
    const Clock::time_point start = Clock::now();
    const size_t runs_left = least - std::min(least, samples.compute.size());
    rig.run(burst_length(run_seconds, options.seconds - elapsed, runs_left), samples);
    elapsed += seconds_since(start);
    report("measuring", elapsed, options.seconds);
  }

  std::vector<double> latency = samples.compute;
  for (size_t i = 0; i < latency.size(); ++i) {
    latency[i] += samples.host_to_device[i] + samples.device_to_host[i];
  }
  return {.iterations = latency.size(),
          .throughput = static_cast<double>(samples.runs) / elapsed,
          .latency = summarize(latency),
          .enqueue = summarize(std::move(samples.enqueue)),
          .host_to_device = summarize(std::move(samples.host_to_device)),
          .compute = summarize(std::move(samples.compute)),
          .device_to_host = summarize(std::move(samples.device_to_host)),
          .shapes = shapes};
}

}  // namespace burnish::analysis
