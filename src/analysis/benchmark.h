#pragma once

#include <memory>
#include <vector>

#include "analysis/rig.h"
#include "core/reporter.h"

namespace burnish::analysis {

/// Percentiles are by nearest rank. No samples give zeros.
Distribution summarize(std::vector<double> samples);

/// What about a result may mislead. `host_step` is the first node that needs the host in a run.
std::vector<std::string> warnings_of(const BenchmarkResult& result, bool on_gpu,
                                     const BenchmarkOptions& options,
                                     const std::optional<std::string>& host_step);

/// A benchmark that goes on in slices, between which the device is idle.
class Benchmark {
 public:
  /// It warms up. The options must outlive it.
  Benchmark(const std::shared_ptr<const runtime::Module>& module, const BenchmarkOptions& options);

  /// Runs at least once on each stream, and gives the median compute time of those runs. It stops
  /// after `seconds`, or else once the options are satisfied.
  double measure(double seconds);
  bool is_complete() const;
  double elapsed() const { return elapsed_; }
  BenchmarkResult result() const;

 private:
  struct Lane {
    std::unique_ptr<Rig> rig;
    std::vector<RunTimes> runs;
    std::size_t started = 0;
  };

  void run_slice(double seconds, double seconds_needed, std::size_t runs_needed);
  std::size_t restart();

  std::shared_ptr<const runtime::Module> module_;
  const BenchmarkOptions& options_;
  std::vector<Lane> lanes_;
  std::size_t variant_ = 0;
  /// How many runs may wait in a stream behind the one in progress.
  std::size_t backlog_ = 0;
  std::size_t warmup_runs_ = 0;
  double elapsed_ = 0;
};

BenchmarkResult benchmark(const std::shared_ptr<const runtime::Module>& module,
                          const BenchmarkOptions& options);

}  // namespace burnish::analysis
