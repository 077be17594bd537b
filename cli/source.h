// Turns the arguments into an engine and its inputs.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "arguments.h"
#include "burnish/burnish.h"

namespace burnish::cli {

using Tensors = std::map<std::string, Tensor>;

BuildOptions build_options(const Arguments& arguments);
LoadOptions load_options(const Arguments& arguments);

/// Whether the file is an engine, or is named like one.
bool is_engine(const std::filesystem::path& path);

/// Loads the file if it is an engine, and builds it if it is a model.
Engine open_engine(const Arguments& arguments, const std::filesystem::path& path);

/// Runs the accuracy guard on the source, which is a model.
Optimized optimize_source(const Arguments& arguments);

/// The sizes that --shape asks for: each range's `opt`.
std::map<std::string, Shape> requested_shapes(const Arguments& arguments);

/// Reads NAME=FILE values. The name may be left out if `tensors` has only one.
std::map<std::string, std::filesystem::path> named_files(const std::string& flag,
                                                         const std::vector<std::string>& values,
                                                         const std::vector<TensorInfo>& tensors);

std::map<std::string, TensorView> views_of(const Tensors& tensors);
/// The result refers to `inputs`.
BenchmarkOptions benchmark_options(const Arguments& arguments, const Tensors& inputs);

/// Throws unless `name` is one of `tensors`.
void check_name(const std::string& flag, const std::string& name,
                const std::vector<TensorInfo>& tensors);

}  // namespace burnish::cli
