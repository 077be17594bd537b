#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "burnish/engine.h"
#include "burnish/export.h"
#include "burnish/tensor.h"

namespace burnish {

struct BenchmarkOptions {
  /// Host tensors by input name. An input that is left out gets random values.
  std::map<std::string, TensorView> inputs{};
  /// Shapes for the random inputs. The default is the first profile's `opt`.
  std::map<std::string, Shape> shapes{};
  double warmup_seconds = 0.2;
  double seconds = 3;           ///< Measure for at least this long,
  std::size_t iterations = 10;  ///< and at least this many runs.
  bool transfers = true;        ///< Copy the inputs to the GPU and the outputs back on each run.
  /// Called between bursts of runs, with the milliseconds measured so far. It may throw to stop.
  ProgressCallback progress{};
  /// Contexts that run at the same time, each on a stream of its own.
  std::size_t streams = 1;
  /// Whether each stream has a host thread. On the CPU it always has.
  bool thread_per_stream = false;
  bool cuda_graph = true;    ///< If false, each kernel is launched by itself.
  bool spin_wait = true;     ///< If false, the host sleeps while it waits for the GPU.
  double delay_seconds = 0;  ///< A pause before the first run.
  double idle_seconds = 0;   ///< A pause after each run.
  /// The profile to run, which also gives the default shapes. The default is the first that fits.
  std::optional<std::size_t> profile{};
};

/// Milliseconds.
struct Distribution {
  double min = 0;
  double mean = 0;
  double median = 0;
  double p90 = 0;
  double p95 = 0;
  double p99 = 0;
  double max = 0;
};

/// When the parts of one run began and ended, in milliseconds since the measuring began.
struct RunTimes {
  double enqueue_start = 0;
  double enqueue_end = 0;
  double start = 0;
  double compute_start = 0;
  double compute_end = 0;
  double end = 0;
};

struct BenchmarkResult {
  std::size_t iterations = 0;
  double throughput = 0;   ///< Runs per second of wall time.
  Distribution latency{};  ///< host_to_device + compute + device_to_host.
  Distribution enqueue{};  ///< Host time inside `enqueue`. It overlaps compute.
  Distribution host_to_device{};
  Distribution compute{};
  Distribution device_to_host{};
  std::map<std::string, Shape> shapes{};  ///< Of the inputs that were used.
  std::size_t streams = 1;
  double seconds = 0;  ///< The wall time of the measured runs.
  std::size_t warmup_iterations = 0;
  std::vector<RunTimes> runs{};  ///< In the order of their starts.
  /// Why the figures may mislead: they are unstable, or bound by the host or by transfers.
  std::vector<std::string> warnings{};
};

BURNISH_API BenchmarkResult benchmark(const Engine& engine, const BenchmarkOptions& options = {});

/// Seeded values that any model accepts: floats in [-1, 1), ones for integers and booleans.
BURNISH_API Tensor random_tensor(DType dtype, const Shape& shape, std::uint32_t seed = 0);

}  // namespace burnish
