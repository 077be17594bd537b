#include "engine_description.h"

#include <fmt/format.h>

#include "burnish/plugin.h"
#include "words.h"

namespace burnish::cli {
namespace {

Json plugins_json(const Engine& engine) {
  Json list = Json::array();
  for (const PluginInfo& plugin : required_plugins(engine)) {
    list.push_back(
        {{"name", plugin.name}, {"version", plugin.version}, {"operators", plugin.operators}});
  }
  return list;
}

Json shape_profile_json(const Engine& engine, std::size_t index, bool with_layers) {
  Json json = {{"shapes", Json::object()}};
  const Profile profile = engine.profiles()[index];
  for (const auto& [name, range] : profile) {
    json["shapes"][name] = {{"min", range.min}, {"opt", range.opt}, {"max", range.max}};
  }
  if (!with_layers) return json;
  json["layers"] = Json::array();
  for (const LayerInfo& layer : engine.layers(index)) {
    json["layers"].push_back({{"name", layer.name},
                              {"kind", layer.kind},
                              {"tactic", layer.tactic},
                              {"dtype", to_string(layer.dtype)},
                              {"sources", layer.sources},
                              {"is_reformat", layer.is_reformat},
                              {"inputs", tensors_json(layer.inputs)},
                              {"outputs", tensors_json(layer.outputs)},
                              {"tuned_microseconds", layer.tuned_microseconds}});
  }
  return json;
}

void print_layers(const std::vector<LayerInfo>& layers) {
  for (const LayerInfo& layer : layers) {
    const std::string time =
        layer.tuned_microseconds > 0 ? fmt::format("{:.1f} us", layer.tuned_microseconds) : "-";
    fmt::print("  {:<10}{:<9}{:>10}  {:<32} {}\n", layer.kind, to_string(layer.dtype), time,
               layer.tactic, layer.name);
  }
}

}  // namespace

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

void print_tensors(const char* role, const std::vector<TensorInfo>& tensors) {
  for (const TensorInfo& tensor : tensors) {
    fmt::print("  {:<7}{}: {}[{}]{}\n", role, printable(tensor.name), to_string(tensor.dtype),
               fmt::join(tensor.axes, ", "),
               tensor.overwrites.empty() ? "" : ", in " + tensor.overwrites);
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

Json engine_json(const Engine& engine, bool with_layers) {
  Json json = {{"weight_bytes", engine.stats().weight_bytes},
               {"inputs", tensors_json(engine.inputs())},
               {"outputs", tensors_json(engine.outputs())},
               {"plugins", plugins_json(engine)},
               {"precision", to_string(engine.precision())},
               {"quantize", to_string(engine.quantization())},
               {"lifted_layers", lifts_json(engine.lifted_layers())},
               {"profiles", Json::array()}};
  for (std::size_t index = 0; index < engine.profiles().size(); ++index) {
    json["profiles"].push_back(shape_profile_json(engine, index, with_layers));
  }
  return json;
}

void print_engine(const Engine& engine, bool with_layers) {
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
  for (std::size_t index = 0; with_layers && index < engine.profiles().size(); ++index) {
    fmt::print("layers of profile {}:\n", index);
    print_layers(engine.layers(index));
  }
}

}  // namespace burnish::cli
