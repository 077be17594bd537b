// Where the time of a run goes.
#pragma once

#include <cstddef>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "burnish/benchmark.h"
#include "burnish/export.h"

namespace burnish {

/// One layer's share of a run. What a file does not say is empty or 0.
struct LayerTime {
  std::string name{};
  std::vector<std::string> sources{};  ///< The model's nodes that it computes, or serves.
  bool is_reformat = false;
  std::string kind{};
  std::string tactic{};
  std::string precision{};
  /// The mean of the middle half of the runs. From trtexec, the mean of all.
  double ms = 0;
  double mean_ms = 0;
  double median_ms = 0;
  double calls = 1;  ///< In each run. A layer in a loop has several.
  double flops = 0;  ///< In each run, as are the bytes that it must read and write.
  double bytes = 0;
  double floor_ms = 0;  ///< The longer of the arithmetic and the traffic, at the ceilings.
  std::vector<std::size_t> producers{};  ///< The positions of the layers whose results it reads.
};

/// The compute time of whole runs, with nothing between their layers.
struct ComputeTime {
  double median_ms = 0;
  /// From the median to the minimum or to the lowest upper percentile, whichever is nearer.
  double spread_ms = 0;
  std::size_t iterations = 0;
};

struct RunProfile {
  std::string origin{};  ///< What messages call it.
  Facts facts{};         ///< The device, versions, precision and shapes.
  std::vector<std::string> flags{};
  std::optional<ComputeTime> compute{};
  Ceilings ceilings{};
  std::vector<LayerTime> layers{};  ///< In the order in which they run.
  std::size_t layer_iterations = 0;
  std::vector<std::string> warnings{};
};

/// The shape of each input in a benchmark with these options.
BURNISH_API std::map<std::string, Shape> input_shapes(const Engine& engine,
                                                      const BenchmarkOptions& options);

/// Benchmarks the engine, and then times its layers in runs of their own, on one stream.
BURNISH_API RunProfile profile_engine(const Engine& engine, const BenchmarkOptions& options = {});
/// The same, after a benchmark that has been run already.
BURNISH_API RunProfile profile_engine(const Engine& engine, const BenchmarkOptions& options,
                                      const BenchmarkResult& benchmarked);

/// The runs in a profile that Burnish saved as JSON, a trtexec log, or trtexec's profile JSON.
/// There is at least one.
BURNISH_API std::vector<RunProfile> load_profiles(const std::filesystem::path& path);

}  // namespace burnish
