// Prints each command's result to standard output, as text or as JSON.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "arguments.h"
#include "burnish/burnish.h"

namespace burnish::cli {

struct RunOutput {
  std::string name;
  Tensor tensor;
  std::filesystem::path file;  ///< Empty if it was not saved.
};

void report_build(const Arguments& arguments, const Engine& engine,
                  const std::optional<Optimized>& search);
void report_run(const Arguments& arguments, const Engine& engine,
                const std::vector<RunOutput>& outputs);
void report_bench(const Arguments& arguments, const Engine& engine, const BenchmarkResult& result);

}  // namespace burnish::cli
