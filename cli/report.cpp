#include "report.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <span>
#include <utility>

#include "burnish/plugin.h"

namespace burnish::cli {
namespace {

using Json = nlohmann::ordered_json;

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

void print_json(const Json& json) {
  fmt::print("{}\n", json.dump(2, ' ', false, Json::error_handler_t::replace));
}

Json tensors_json(const std::vector<TensorInfo>& tensors) {
  Json list = Json::array();
  for (const TensorInfo& tensor : tensors) {
    list.push_back({{"name", tensor.name},
                    {"dtype", to_string(tensor.dtype)},
                    {"shape", tensor.shape},
                    {"axes", tensor.axes}});
    if (!tensor.overwrites.empty()) list.back()["overwrites"] = tensor.overwrites;
  }
  return list;
}

Json plugins_json(const Engine& engine) {
  Json list = Json::array();
  for (const PluginInfo& plugin : required_plugins(engine)) {
    list.push_back(
        {{"name", plugin.name}, {"version", plugin.version}, {"operators", plugin.operators}});
  }
  return list;
}

Json profile_json(const Engine& engine, std::size_t index, bool with_layers) {
  Json json = {{"shapes", Json::object()}};
  const Profile profile = engine.profiles()[index];
  for (const auto& [name, range] : profile) {
    json["shapes"][name] = {{"min", range.min}, {"opt", range.opt}, {"max", range.max}};
  }
  if (!with_layers) return json;
  json["layers"] = Json::array();
  for (const LayerInfo& layer : engine.layers(index)) {
    json["layers"].push_back({{"kind", layer.kind},
                              {"tactic", layer.tactic},
                              {"dtype", to_string(layer.dtype)},
                              {"sources", layer.sources},
                              {"tuned_microseconds", layer.tuned_microseconds}});
  }
  return json;
}

void print_tensors(const char* role, const std::vector<TensorInfo>& tensors) {
  for (const TensorInfo& tensor : tensors) {
    fmt::print("  {:<7}{}: {}[{}]{}\n", role, tensor.name, to_string(tensor.dtype),
               fmt::join(tensor.axes, ", "),
               tensor.overwrites.empty() ? "" : ", in " + tensor.overwrites);
  }
}

void print_layers(const std::vector<LayerInfo>& layers) {
  for (const LayerInfo& layer : layers) {
    const std::string time =
        layer.tuned_microseconds > 0 ? fmt::format("{:.1f} us", layer.tuned_microseconds) : "-";
    fmt::print("  {:<10}{:<9}{:>10}  {:<32} {}\n", layer.kind, to_string(layer.dtype), time,
               layer.tactic, fmt::join(layer.sources, " "));
  }
}

Json lifts_json(const std::vector<LiftedLayer>& layers) {
  Json list = Json::array();
  for (const LiftedLayer& layer : layers) {
    list.push_back({{"name", layer.name},
                    {"precision", to_string(layer.precision)},
                    {"reason", layer.reason}});
  }
  return list;
}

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
  const std::size_t profiles = engine.profiles().size();
  if (arguments.json) {
    Json json = {{"engine", arguments.engine_path},
                 {"bytes", bytes},
                 {"device", to_string(engine.device())},
                 {"seconds", stats.seconds},
                 {"tactics_timed", stats.tactics_timed},
                 {"kernels_compiled", stats.kernels_compiled},
                 {"weight_bytes", stats.weight_bytes},
                 {"inputs", tensors_json(engine.inputs())},
                 {"outputs", tensors_json(engine.outputs())},
                 {"plugins", plugins_json(engine)},
                 {"precision", to_string(engine.precision())},
                 {"quantize", to_string(engine.quantization())},
                 {"lifted_layers", lifts_json(engine.lifted_layers())},
                 {"profiles", Json::array()}};
    if (search) json["search"] = search_json(*search);
    for (std::size_t index = 0; index < profiles; ++index) {
      json["profiles"].push_back(profile_json(engine, index, arguments.layers));
    }
    print_json(json);
    return;
  }
  fmt::print("{}: {:.1f} MB, built for {} in {:.1f} s ({} tactics timed, {} kernels compiled)\n",
             arguments.engine_path, static_cast<double>(bytes) / 1e6, to_string(engine.device()),
             stats.seconds, stats.tactics_timed, stats.kernels_compiled);
  print_tensors("input", engine.inputs());
  print_tensors("output", engine.outputs());
  for (const PluginInfo& plugin : required_plugins(engine)) {
    fmt::print("  plugin {}, version {}: {}\n", plugin.name, plugin.version,
               fmt::join(plugin.operators, ", "));
  }
  for (const LiftedLayer& layer : engine.lifted_layers()) {
    fmt::print("  lifted {} to {}: {}\n", layer.name,
               layer.precision == Precision::model ? "its own type" : to_string(layer.precision),
               layer.reason);
  }
  for (std::size_t index = 0; arguments.layers && index < profiles; ++index) {
    fmt::print("layers of profile {}:\n", index);
    print_layers(engine.layers(index));
  }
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
                 {"iterations", result.iterations},
                 {"throughput", result.throughput}};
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
