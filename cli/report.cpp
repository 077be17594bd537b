#include "report.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <span>
#include <utility>

#include "engine_description.h"

namespace burnish::cli {
namespace {

constexpr std::size_t kValuesShown = 8;

constexpr std::array kStatistics = {
    std::pair{"min", &Distribution::min},       std::pair{"mean", &Distribution::mean},
    std::pair{"median", &Distribution::median}, std::pair{"p90", &Distribution::p90},
    std::pair{"p95", &Distribution::p95},       std::pair{"p99", &Distribution::p99},
    std::pair{"max", &Distribution::max}};

constexpr std::array kPhases = {std::pair{"latency", &BenchmarkResult::latency},
                                std::pair{"enqueue", &BenchmarkResult::enqueue},
                                std::pair{"host_to_device", &BenchmarkResult::host_to_device},
                                std::pair{"compute", &BenchmarkResult::compute},
                                std::pair{"device_to_host", &BenchmarkResult::device_to_host}};

Json search_json(const Optimized& search) {
  Json trials = Json::array();
  for (const Trial& trial : search.trials) {
    trials.push_back({{"precision", to_string(trial.precision)},
                      {"quantize", to_string(trial.quantize)},
                      {"lifted_layers", lifts_json(trial.lifted_layers)},
                      {"drop", trial.drop},
                      {"milliseconds", trial.milliseconds ? Json(*trial.milliseconds) : Json()},
                      {"obstacle", trial.obstacle}});
  }
  return {{"trials", trials}, {"chosen", search.chosen}, {"verdict", search.verdict}};
}

void print_search(const Optimized& search) {
  fmt::print("\n  {:<11}{:<14}{:>7}{:>11}{:>12}\n", "precision", "quantize", "lifted", "drop",
             "time");
  for (const Trial& trial : search.trials) {
    fmt::print("  {:<11}{:<14}{:>7}{:>11.3g}{:>12}  {}\n", to_string(trial.precision),
               to_string(trial.quantize), trial.lifted_layers.size(), trial.drop,
               trial.milliseconds ? fmt::format("{:.3f} ms", *trial.milliseconds) : "-",
               &trial == &search.trials[search.chosen] ? "chosen" : trial.obstacle);
  }
  fmt::print("\n{}\n", search.verdict);
}

/// The statistics are over the finite elements.
struct Summary {
  double min = std::numeric_limits<double>::quiet_NaN();
  double mean = 0;
  double max = std::numeric_limits<double>::quiet_NaN();
  std::size_t not_finite = 0;
  std::vector<double> first;
};

Summary summarize(const Tensor& tensor) {
  const Tensor wide = tensor.converted(DType::float64);
  const std::span values(wide.data<const double>(), static_cast<std::size_t>(wide.size()));
  Summary summary;
  for (const double value : values) {
    if (summary.first.size() < kValuesShown) summary.first.push_back(value);
    if (!std::isfinite(value)) {
      ++summary.not_finite;
      continue;
    }
    summary.min = std::fmin(summary.min, value);
    summary.max = std::fmax(summary.max, value);
    summary.mean += value;
  }
  summary.mean /= static_cast<double>(values.size() - summary.not_finite);
  return summary;
}

Json output_json(const RunOutput& output) {
  const Summary summary = summarize(output.tensor);
  Json json = {{"dtype", to_string(output.tensor.dtype())},
               {"shape", output.tensor.shape()},
               {"min", summary.min},
               {"mean", summary.mean},
               {"max", summary.max},
               {"not_finite", summary.not_finite},
               {"first", summary.first}};
  if (!output.file.empty()) json["file"] = output.file.string();
  return json;
}

void print_output(const RunOutput& output) {
  const Tensor& tensor = output.tensor;
  fmt::print("{}: {} {}\n", output.name, to_string(tensor.dtype()), to_string(tensor.shape()));
  if (tensor.size() > 0) {
    const Summary summary = summarize(tensor);
    fmt::print("  {:.7g}{}\n", fmt::join(summary.first, " "),
               std::cmp_greater(tensor.size(), kValuesShown) ? " ..." : "");
    fmt::print("  min {:.7g}, mean {:.7g}, max {:.7g}\n", summary.min, summary.mean, summary.max);
    if (summary.not_finite > 0) fmt::print("  {} are NaN or infinite\n", summary.not_finite);
  }
  if (!output.file.empty()) fmt::print("  saved to {}\n", output.file.string());
}

}  // namespace

void report_build(const Arguments& arguments, const Engine& engine,
                  const std::optional<Optimized>& search) {
  const BuildStats stats = engine.stats();
  const std::uintmax_t bytes = std::filesystem::file_size(arguments.engine_path);
  if (arguments.json) {
    Json json = {
        {"engine", arguments.engine_path},      {"bytes", bytes},
        {"device", to_string(engine.device())}, {"seconds", stats.seconds},
        {"tactics_timed", stats.tactics_timed}, {"kernels_compiled", stats.kernels_compiled}};
    json.update(engine_json(engine, arguments.layers));
    if (search) json["search"] = search_json(*search);
    print_json(json);
    return;
  }
  fmt::print("{}: {:.1f} MB, built for {} in {:.1f} s ({} tactics timed, {} kernels compiled)\n",
             arguments.engine_path, static_cast<double>(bytes) / 1e6, to_string(engine.device()),
             stats.seconds, stats.tactics_timed, stats.kernels_compiled);
  print_engine(engine, arguments.layers);
  if (search) print_search(*search);
}

void report_run(const Arguments& arguments, const Engine& engine,
                const std::vector<RunOutput>& outputs) {
  if (!arguments.json) {
    std::ranges::for_each(outputs, print_output);
    return;
  }
  Json json = {{"device", to_string(engine.device())}, {"outputs", Json::object()}};
  for (const RunOutput& output : outputs) json["outputs"][output.name] = output_json(output);
  print_json(json);
}

void report_bench(const Arguments& arguments, const Engine& engine, const BenchmarkResult& result) {
  if (arguments.json) {
    Json json = {{"device", to_string(engine.device())},
                 {"shapes", result.shapes},
                 {"streams", result.streams},
                 {"iterations", result.iterations},
                 {"throughput", result.throughput},
                 {"warnings", result.warnings}};
    for (const auto& [phase, times] : kPhases) {
      for (const auto& [name, value] : kStatistics) json[phase][name] = result.*times.*value;
    }
    print_json(json);
    return;
  }
  fmt::print("device      {}\n", to_string(engine.device()));
  for (const auto& [name, shape] : result.shapes) {
    fmt::print("input       {}: {}\n", name, to_string(shape));
  }
  if (result.streams > 1) fmt::print("streams     {}\n", result.streams);
  fmt::print("throughput  {:.1f} runs/s over {} runs\n\n{:<14}", result.throughput,
             result.iterations, "milliseconds");
  for (const auto& statistic : kStatistics) fmt::print(" {:>9}", statistic.first);
  for (const auto& [phase, times] : kPhases) {
    std::string label = phase;
    std::ranges::replace(label, '_', '-');
    fmt::print("\n{:<14}", label);
    for (const auto& statistic : kStatistics) {
      fmt::print(" {:>9.3f}", result.*times.*statistic.second);
    }
  }
  fmt::print("\n");
}

}  // namespace burnish::cli
