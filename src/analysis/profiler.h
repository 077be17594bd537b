// Timing an engine's layers where they run.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "analysis/layers.h"
#include "analysis/rig.h"
#include "burnish/profile.h"

namespace burnish::analysis {

class Profiler final : runtime::Probe {
 public:
  /// It warms up.
  Profiler(std::shared_ptr<const CompiledModel> model, const BenchmarkOptions& options);
  Profiler(const Profiler&) = delete;
  Profiler& operator=(const Profiler&) = delete;
  ~Profiler();

  /// Times a burst of runs.
  void measure();
  bool is_complete() const;
  void report(const Reporter& reporter) const;
  RunProfile result(const BenchmarkResult& benchmarked) const;

 private:
  struct Stretch;
  class Recorder;

  /// What a layer has done in the runs so far.
  struct Tally {
    std::vector<double> milliseconds;  ///< By run.
    double calls = 0;
    double flops = 0;
    double bytes = 0;
    std::string tactic;
    const kernel::Problem* problem = nullptr;
  };

  std::unique_ptr<backend::Executable> link(const runtime::SegmentCalls& calls) override;
  void call_plugin(const runtime::CallPlugin& plugin, backend::Stream stream,
                   const std::function<void()>& call) override;
  Tally& add_time(const void* layer, std::size_t run, double milliseconds);

  std::shared_ptr<const CompiledModel> model_;
  double seconds_needed_;
  std::size_t runs_needed_;
  std::vector<std::shared_ptr<Stretch>> stretches_;
  std::map<const void*, Tally> tallies_;
  std::size_t runs_ = 0;
  double elapsed_ = 0;
  std::unique_ptr<Rig> rig_;
  std::size_t variant_ = 0;
};

}  // namespace burnish::analysis
