#pragma once

#include <memory>
#include <vector>

#include "burnish/benchmark.h"
#include "runtime/module.h"

namespace burnish::analysis {

/// Percentiles are by nearest rank. No samples give zeros.
Distribution summarize(std::vector<double> samples);

BenchmarkResult benchmark(const std::shared_ptr<const runtime::Module>& module,
                          const BenchmarkOptions& options);

}  // namespace burnish::analysis
