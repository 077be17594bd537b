// inspect and doctor.
#include <fmt/format.h>

#include <algorithm>
#include <limits>

#include "commands.h"
#include "engine_description.h"
#include "source.h"
#include "words.h"

namespace burnish::cli {
namespace {

Json nodes_json(const std::vector<NodeInfo>& nodes) {
  Json list = Json::array();
  for (const NodeInfo& node : nodes) {
    list.push_back({{"name", node.name}, {"op", node.op}});
    if (!node.obstacle.empty()) list.back()["obstacle"] = node.obstacle;
  }
  return list;
}

void inspect_model(const Arguments& arguments) {
  for (const std::string& library : arguments.plugins) load_plugin(library);
  const ModelInfo info = inspect(Network::from_onnx(arguments.source), build_options(arguments));
  std::map<std::string, std::size_t> counts;
  for (const NodeInfo& node : info.nodes) ++counts[node.op];
  if (arguments.json) {
    Json json = {{"model", arguments.source},
                 {"producer", info.producer},
                 {"opset", info.opset},
                 {"inputs", tensors_json(info.inputs)},
                 {"outputs", tensors_json(info.outputs)},
                 {"weight_bytes", info.weight_bytes},
                 {"operators", counts},
                 {"unsupported", nodes_json(info.unsupported)},
                 {"obstacle", info.obstacle}};
    if (arguments.layers) json["nodes"] = nodes_json(info.nodes);
    return print_json(json);
  }
  fmt::print("{}: an ONNX model of opset {}{}, with {} nodes and {} of weights\n", arguments.source,
             info.opset, info.producer.empty() ? "" : " from " + printable(info.producer),
             info.nodes.size(), size_text(info.weight_bytes));
  print_tensors("input", info.inputs);
  print_tensors("output", info.outputs);
  std::vector<std::string> operators;
  for (const auto& [op, count] : counts)
    operators.push_back(fmt::format("{} {}", count, printable(op)));
  fmt::print("  operators: {}\n", fmt::join(operators, ", "));
  for (std::size_t i = 0; arguments.layers && i < info.nodes.size(); ++i)
    fmt::print("  {:<24} {}\n", printable(info.nodes[i].op), printable(info.nodes[i].name));
  for (const NodeInfo& node : info.unsupported)
    fmt::print("  unsupported: {} ({}): {}\n", printable(node.name), printable(node.op),
               printable(node.obstacle));
  if (!info.obstacle.empty()) fmt::print("  it cannot be built as it is: {}\n", info.obstacle);
  if (info.unsupported.empty() && info.obstacle.empty()) fmt::print("  every node is supported\n");
}

Json tuning_json(const DeviceTuning& tuning, bool with_problems) {
  Json json = {{"device", tuning.device},
               {"software", Json::object()},
               {"distinct_layers", tuning.problems.size()}};
  for (const auto& [name, version] : tuning.software) json["software"][name] = version;
  for (std::size_t i = 0; with_problems && i < tuning.problems.size(); ++i) {
    const auto& [problem, tactic, microseconds] = tuning.problems[i];
    json["choices"].push_back(
        {{"problem", problem}, {"tactic", tactic}, {"microseconds", microseconds}});
  }
  return json;
}

std::string limit_text(const Shape& shape) {
  std::vector<std::string> sizes;
  for (const std::int64_t size : shape)
    sizes.push_back(size == std::numeric_limits<std::int64_t>::max() ? "any"
                                                                     : std::to_string(size));
  return shape.empty() ? "scalar" : fmt::format("{}", fmt::join(sizes, "x"));
}

void print_tuning(const EngineInfo& info, bool with_problems) {
  for (const DeviceTuning& tuning : info.tuning) {
    std::string software;
    for (const auto& [name, version] : tuning.software)
      software += fmt::format(", {} {}", name, version);
    fmt::print("tuned for {}: {} distinct layers{}\n", printable(tuning.device),
               tuning.problems.size(), printable(software));
    // The layers of the device that it is loaded on have been listed in full.
    if (!with_problems || tuning.device == info.device) continue;
    for (const auto& [problem, tactic, microseconds] : tuning.problems)
      fmt::print("  {:>8.1f} us  {:<32} {}\n", microseconds, printable(tactic), printable(problem));
  }
}

void inspect_engine(Arguments arguments) {
  arguments.tune = "never";
  const Engine engine = open_engine(arguments, arguments.source);
  const EngineInfo info = inspect(engine);
  const std::uintmax_t bytes = std::filesystem::file_size(arguments.source);
  if (arguments.json) {
    Json json = {{"engine", arguments.source},
                 {"bytes", bytes},
                 {"producer", info.producer},
                 {"flags", to_flags(info.options)},
                 {"timing_only", info.options.timing_only},
                 {"device", to_string(engine.device())},
                 {"code_bytes", info.code_bytes},
                 {"tuning", Json::array()}};
    for (const DeviceTuning& tuning : info.tuning)
      json["tuning"].push_back(tuning_json(tuning, arguments.layers));
    json.update(engine_json(engine, arguments.layers));
    for (std::size_t i = 0; i < info.activation_bytes.size(); ++i)
      json["profiles"][i]["activation_bytes"] = info.activation_bytes[i];
    return print_json(json);
  }
  const std::string flags = printable(shell_words(to_flags(info.options)));
  fmt::print("{}: an engine of {}, built by Burnish {} with {}\n", arguments.source,
             size_text(bytes),
             info.producer.empty() ? "of an unknown release" : printable(info.producer),
             flags.empty() ? "the default options" : flags);
  if (info.options.timing_only)
    fmt::print("  its ranges are made up, so it serves only for timing\n");
  print_engine(engine, arguments.layers);
  fmt::print("on {}: {} of weights\n", info.device, size_text(engine.stats().weight_bytes));
  const std::vector<Profile> profiles = engine.profiles();
  for (std::size_t i = 0; i < profiles.size(); ++i) {
    fmt::print("profile {}: {} layers, and {} of activations for each context\n", i,
               engine.layers(i).size(), size_text(info.activation_bytes[i]));
    for (const auto& [name, range] : profiles[i]) {
      fmt::print("  {}: {}\n", printable(name),
                 range.min == range.max ? to_string(range.opt)
                                        : fmt::format("{} to {}, tuned at {}", to_string(range.min),
                                                      limit_text(range.max), to_string(range.opt)));
    }
  }
  print_tuning(info, arguments.layers);
}

void print_finding(const Finding& finding) {
  std::vector<std::string> parts{finding.version, finding.path, finding.detail};
  std::erase(parts, "");
  fmt::print("{:<14}{:<12}{}\n", finding.name, to_string(finding.status), fmt::join(parts, "  "));
  if (finding.status != Finding::Status::ok)
    fmt::print("{0:<26}cost: {1}\n{0:<26}mend: {2}\n", "", finding.cost, finding.remedy);
}

}  // namespace

void inspect_command(const Arguments& arguments) {
  is_engine(arguments.source) ? inspect_engine(arguments) : inspect_model(arguments);
}

bool doctor_command(const Arguments& arguments) {
  const std::vector<Finding> findings = diagnose();
  const auto faults = std::ranges::count(findings, true, &Finding::is_fault);
  if (arguments.json) {
    Json json = {{"healthy", faults == 0}, {"findings", Json::array()}};
    for (const Finding& each : findings) {
      json["findings"].push_back({{"name", each.name},
                                  {"status", to_string(each.status)},
                                  {"version", each.version},
                                  {"path", each.path},
                                  {"detail", each.detail},
                                  {"cost", each.cost},
                                  {"remedy", each.remedy},
                                  {"is_fault", each.is_fault}});
    }
    print_json(json);
    return faults == 0;
  }
  std::ranges::for_each(findings, print_finding);
  if (faults > 0) {
    fmt::print("\n{} of these hold{} the GPU back.\n", faults, faults == 1 ? "s" : "");
  } else {
    fmt::print("\n{}\n", available_devices().size() > 1
                             ? "The GPU is ready."
                             : "This machine has no NVIDIA GPU. Engines run on the CPU.");
  }
  return faults == 0;
}

}  // namespace burnish::cli
