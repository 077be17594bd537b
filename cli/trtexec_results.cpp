#include "trtexec_results.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "engine_description.h"
#include "trtexec_log.h"

namespace burnish::cli::trtexec {
namespace {

using T = RunTimes;

std::string dumped(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

/// An entry to a line, as scripts that read these files by line expect.
void save_array(const std::string& path, const std::vector<Json>& entries) {
  if (path.empty()) return;
  std::string text = "[\n";
  for (const Json& entry : entries)
    text += (&entry == entries.data() ? "  " : ", ") + dumped(entry) + "\n";
  save_text(path, text + "]\n");
}

void log_phase(const char* title, const Distribution& known, const BenchmarkResult& result,
               double T::* from, double T::* to, const Flags& flags) {
  std::vector<double> times;
  for (const RunTimes& run : result.runs) times.push_back(run.*to - run.*from);
  std::ranges::sort(times);
  std::string line =
      fmt::format("{}: min = {:g} ms, max = {:g} ms, mean = {:g} ms, median = {:g} ms", title,
                  known.min, known.max, known.mean, known.median);
  for (const double percent : flags.percentiles) {
    const double rank = std::ceil(percent * static_cast<double>(times.size()) / 100);
    line += fmt::format(", percentile({:g}%) = {:g} ms", percent,
                        times[static_cast<std::size_t>(std::max(rank, 1.0)) - 1]);
  }
  log_info(line);
}

void log_averages(const BenchmarkResult& result, std::size_t count) {
  log_info(fmt::format("\n=== Trace details ===\nTrace averages of {} runs:", count));
  for (std::span runs(result.runs); runs.size() >= count; runs = runs.subspan(count)) {
    const auto mean = [&](double T::* from, double T::* to) {
      double sum = 0;
      for (const RunTimes& run : runs.first(count)) sum += run.*to - run.*from;
      return sum / static_cast<double>(count);
    };
    log_info(fmt::format(
        "Average on {} runs - GPU latency: {:g} ms - Host latency: {:g} ms (enqueue {:g} ms)",
        count, mean(&T::compute_start, &T::compute_end), mean(&T::start, &T::end),
        mean(&T::enqueue_start, &T::enqueue_end)));
  }
}

Json tensor_list(const std::vector<TensorInfo>& tensors, Device device) {
  Json list = Json::array();
  for (const TensorInfo& tensor : tensors) {
    list.push_back({{"Name", tensor.name},
                    {"Location", device == Device::cpu() ? "Host" : "Device"},
                    {"Dimensions", tensor.shape},
                    {"Format/Datatype", to_string(tensor.dtype)}});
  }
  return list;
}

Json layer_entry(const LayerInfo& layer, Device device) {
  std::string nodes;
  for (const std::string& source : layer.sources)
    nodes += fmt::format("{}[ONNX Layer: {}]", nodes.empty() ? "" : " ", source);
  return {{"Name", layer.name},
          {"LayerType", layer.is_reformat ? "Reformat" : layer.kind},
          {"Inputs", tensor_list(layer.inputs, device)},
          {"Outputs", tensor_list(layer.outputs, device)},
          {"TacticName", layer.tactic},
          {"Precision", to_string(layer.dtype)},
          {"Metadata", nodes}};
}

/// JSON has no NaN and no infinity, so those are null.
std::vector<Json> values_of(const Tensor& tensor) {
  const bool is_whole = tensor.dtype() > DType::float64 && tensor.dtype() <= DType::boolean;
  const Tensor wide = tensor.converted(is_whole ? DType::int64 : DType::float64);
  if (!is_whole) return {wide.data<double>(), wide.data<double>() + wide.size()};
  if (tensor.dtype() == DType::uint64)
    return {tensor.data<std::uint64_t>(), tensor.data<std::uint64_t>() + wide.size()};
  return {wide.data<std::int64_t>(), wide.data<std::int64_t>() + wide.size()};
}

}  // namespace

void report_layers(const Flags& flags, const Engine& engine) {
  if (!flags.dump_layers && flags.exported_layers.empty()) return;
  Json json = {{"Layers", Json::array()}, {"Bindings", Json::array()}};
  std::string text = "\n=== Layer Information ===\nLayers:";
  for (const LayerInfo& layer : engine.layers(flags.benchmark.profile.value_or(0))) {
    json["Layers"].push_back(layer_entry(layer, engine.device()));
    if (flags.profiling_verbosity != "none")
      text += "\n" + (flags.profiling_verbosity == "detailed" ? dumped(json["Layers"].back())
                                                              : layer.name);
  }
  text += "\n\nBindings:";
  for (const auto& side : {engine.inputs(), engine.outputs()}) {
    for (const TensorInfo& tensor : side) {
      json["Bindings"].push_back(tensor.name);
      text += "\n" + printable(tensor.name);
    }
  }
  if (flags.dump_layers) log_info(text);
  if (!flags.exported_layers.empty())
    save_text(flags.exported_layers,
              json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n");
}

void report_times(const Flags& flags, const BenchmarkResult& result) {
  log_info(fmt::format("Warmup completed {} queries over {:g} ms", result.warmup_iterations,
                       1e3 * flags.benchmark.warmup_seconds));
  log_info(
      fmt::format("Timing trace has {} queries over {:g} s", result.iterations, result.seconds));
  log_averages(result, flags.runs_per_average);
  log_info(fmt::format("\n=== Performance summary ===\nThroughput: {:g} qps", result.throughput));
  log_phase("Latency", result.latency, result, &T::start, &T::end, flags);
  log_phase("Enqueue Time", result.enqueue, result, &T::enqueue_start, &T::enqueue_end, flags);
  log_phase("H2D Latency", result.host_to_device, result, &T::start, &T::compute_start, flags);
  log_phase("GPU Compute Time", result.compute, result, &T::compute_start, &T::compute_end, flags);
  log_phase("D2H Latency", result.device_to_host, result, &T::compute_end, &T::end, flags);
  log_info(fmt::format("Total Host Walltime: {:g} s\nTotal GPU Compute Time: {:g} s",
                       result.seconds,
                       result.compute.mean * static_cast<double>(result.iterations) / 1e3));
  for (const std::string& warning : result.warnings) log_warning("* " + warning);
  if (flags.exported_times.empty()) return;
  std::vector<Json> entries;
  for (const RunTimes& run : result.runs) {
    entries.push_back({{"startEnqMs", run.enqueue_start},
                       {"endEnqMs", run.enqueue_end},
                       {"startH2dMs", run.start},
                       {"endH2dMs", run.compute_start},
                       {"startComputeMs", run.compute_start},
                       {"endComputeMs", run.compute_end},
                       {"startD2hMs", run.compute_end},
                       {"endD2hMs", run.end},
                       {"h2dMs", run.compute_start - run.start},
                       {"computeMs", run.compute_end - run.compute_start},
                       {"d2hMs", run.end - run.compute_end},
                       {"latencyMs", run.end - run.start}});
  }
  save_array(flags.exported_times, entries);
}

void report_outputs(const Flags& flags, const Engine& engine, const Tensors& inputs) {
  if (!flags.dump_output && flags.exported_output.empty()) return;
  const Tensors results = engine.run(views_of(inputs));
  if (flags.dump_output) log_info("\nOutput Tensors:");
  std::vector<Json> entries;
  for (const TensorInfo& info : engine.outputs()) {
    const Tensor& tensor =
        info.overwrites.empty() ? results.at(info.name) : inputs.at(info.overwrites);
    entries.push_back({{"name", info.name},
                       {"dimensions", to_string(tensor.shape())},
                       {"values", values_of(tensor)}});
    if (!flags.dump_output) continue;
    std::string line;
    for (const Json& value : entries.back()["values"])
      line += (line.empty() ? "" : " ") +
              (value.is_number_float() ? fmt::format("{:g}", value.get<double>()) : value.dump());
    log_info(fmt::format("{}: ({})\n{}", printable(info.name), to_string(tensor.shape()), line));
  }
  save_array(flags.exported_output, entries);
}

void report_profile(const Flags& flags, const RunProfile& profile) {
  LayerTime total{.name = "Total"};
  for (const LayerTime& layer : profile.layers) {
    total.mean_ms += layer.mean_ms;
    total.median_ms += layer.median_ms;
  }
  const auto runs = static_cast<double>(profile.layer_iterations);
  const auto share = [&](const LayerTime& layer) {
    return total.mean_ms > 0 ? 100 * layer.mean_ms / total.mean_ms : 0;
  };
  const auto row = [&](const LayerTime& layer) {
    return fmt::format("\n{:>11.2f} {:>12.4f} {:>12.4f} {:>9.1f}   {}", layer.mean_ms * runs,
                       layer.mean_ms, layer.median_ms, share(layer), printable(layer.name));
  };
  std::string table = fmt::format(
      "\n=== Profile ({} iterations ) ===\n   Time(ms)     Avg.(ms)   Median(ms)   Time(%)   Layer",
      profile.layer_iterations);
  std::vector<Json> entries(1, Json{{"count", profile.layer_iterations}});
  for (const LayerTime& layer : profile.layers) {
    table += row(layer);
    entries.push_back({{"name", layer.name},
                       {"timeMs", layer.mean_ms * runs},
                       {"averageMs", layer.mean_ms},
                       {"medianMs", layer.median_ms},
                       {"percentage", share(layer)}});
  }
  if (flags.dump_profile) log_info(table + row(total) + "\n");
  save_array(flags.exported_profile, entries);
}

}  // namespace burnish::cli::trtexec
