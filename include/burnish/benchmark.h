#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>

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

struct BenchmarkResult {
  std::size_t iterations = 0;
  double throughput = 0;   ///< Runs per second of wall time.
  Distribution latency{};  ///< host_to_device + compute + device_to_host.
  Distribution enqueue{};  ///< Host time inside `enqueue`. It overlaps compute.
  Distribution host_to_device{};
  Distribution compute{};
  Distribution device_to_host{};
  std::map<std::string, Shape> shapes{};  ///< Of the inputs that were used.
};

BURNISH_API BenchmarkResult benchmark(const Engine& engine, const BenchmarkOptions& options = {});

/// Seeded values that any model accepts: floats in [-1, 1), ones for integers and booleans.
BURNISH_API Tensor random_tensor(DType dtype, const Shape& shape, std::uint32_t seed = 0);

}  // namespace burnish
