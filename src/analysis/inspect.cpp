#include "burnish/inspect.h"

#include <algorithm>
#include <set>

#include "analysis/layers.h"
#include "api/access.h"
#include "builder/engine_file.h"
#include "builder/tuning_sizes.h"
#include "core/fail.h"
#include "ir/origin.h"
#include "onnx/order.h"
#include "ops/import.h"
#include "runtime/schedule.h"

namespace burnish {
namespace {

/// As the file declares them.
std::vector<TensorInfo> declared(const std::vector<onnx::ValueInfo>& values,
                                 const onnx::Model& model) {
  std::set<std::string> weights;
  for (const onnx::TensorData& tensor : model.initializers) weights.insert(tensor.name);
  std::vector<TensorInfo> infos;
  for (const onnx::ValueInfo& value : values) {
    const std::optional<DType> dtype = onnx::dtype_from_code(value.type_code);
    if (!dtype || weights.contains(value.name)) continue;
    TensorInfo& info = infos.emplace_back(TensorInfo{value.name, *dtype});
    for (const onnx::Axis& axis : value.shape.value_or(std::vector<onnx::Axis>{{-1, "..."}})) {
      info.shape.push_back(std::max<int64_t>(axis.size, -1));
      info.axes.push_back(axis.size >= 0      ? std::to_string(axis.size)
                          : axis.name.empty() ? "?"
                                              : axis.name);
    }
  }
  return infos;
}

std::vector<TensorInfo> inferred(const ir::Graph& graph, const std::vector<ir::Port>& ports) {
  std::vector<TensorInfo> infos;
  for (const ir::Port& port : ports) {
    const ir::Type& type = graph[port.node].type;
    infos.push_back(analysis::describe_tensor(port.name, type.dtype, type.shape));
  }
  return infos;
}

size_t arena_bytes(const runtime::Variant& variant, const ir::Graph& graph) {
  const Sizes sizes = builder::with_typical_sizes(graph, variant.sizes.opt);
  size_t most = 0;
  for (const runtime::Segment& segment : variant.segments) {
    const auto holds = [&](const ir::Constraint& each) { return each.holds(sizes); };
    if (std::ranges::all_of(segment.assumptions, holds))
      most = std::max(most, runtime::Schedule(segment, sizes).arena_bytes());
  }
  return most;
}

std::string range_text(const Profile::value_type& entry) {
  const auto& [name, range] = entry;
  if (range.min == range.max) return fmt::format("{}={}", name, to_string(range.opt));
  return fmt::format("{}={}:{}:{}", name, to_string(range.min), to_string(range.opt),
                     to_string(range.max));
}

}  // namespace

ModelInfo inspect(const Network& network, const BuildOptions& options) {
  const onnx::Model& model = ApiAccess::model(network);
  ModelInfo info{model.producer, model.opset, declared(model.inputs, model),
                 declared(model.outputs, model)};
  for (const onnx::TensorData& tensor : model.initializers) {
    if (!tensor.weight) continue;
    info.weight_bytes += ir::bytes_of(*tensor.weight);
    if (is_half(tensor.weight->dtype)) info.half_weight_bytes += ir::bytes_of(*tensor.weight);
  }
  try {
    onnx::Orders orders;
    for (const onnx::Node* node : orders.of(model).nodes)
      info.nodes.push_back({onnx::name_of(*node), onnx::full_type(*node)});
    const ir::Graph graph = ops::import_model(
        model, ops::resolve_signature(model, options.profiles, options.io_formats));
    info.inputs = inferred(graph, graph.inputs);
    info.outputs = inferred(graph, graph.outputs);
  } catch (const ops::UnsupportedNodes& error) {
    for (const auto& [node, op, reason] : error.refusals)
      info.unsupported.push_back({node, op, reason});
  } catch (const InputError& error) {
    info.obstacle = error.what();
  }
  return info;
}

EngineInfo inspect(const Engine& engine) {
  const CompiledModel& model = *ApiAccess::model(engine);
  EngineInfo info{model.portable.producer, model.portable.options,
                  model.module.backend->fingerprint()};
  std::map<std::string, DeviceTuning> devices;
  for (const auto& [key, record] : model.tuning.records)
    devices[record.device].problems.push_back({record.outline, record.tactic, record.microseconds});
  for (auto& [device, tuning] : devices) {
    tuning.device = device;
    if (model.tuning.software.contains(device)) tuning.software = model.tuning.software.at(device);
    std::ranges::stable_sort(tuning.problems, std::greater(), &TunedProblem::microseconds);
    info.tuning.push_back(std::move(tuning));
  }
  for (const auto& entry : model.tuning.code) info.code_bytes += entry.second->size();
  for (const runtime::Variant& variant : model.module.variants)
    info.activation_bytes.push_back(arena_bytes(variant, model.portable.graph));
  return info;
}

BuildOptions stored_options(const std::filesystem::path& path) {
  return builder::read_engine_file(path).model.options;
}

std::vector<std::string> to_flags(const BuildOptions& options) {
  const BuildOptions plain;
  std::vector<std::string> flags;
  const auto add = [&](const char* flag, const auto& value) {
    flags.push_back(fmt::format("--{}={}", flag, value));
  };
  if (options.precision != plain.precision) add("precision", to_string(options.precision));
  if (options.quantize != plain.quantize) add("quantize", to_string(options.quantize));
  if (options.timing_only) flags.emplace_back("--timing-only");
  for (const auto& [pattern, precision] : options.layer_precisions)
    add("layer-precision", pattern + "=" + to_string(precision));
  for (const LiftedLayer& layer : options.lifted_layers)
    add("layer-precision", layer.name + "=" + to_string(layer.precision));
  for (const auto& [pattern, tactic] : options.layer_tactics)
    add("layer-tactic", pattern + "=" + tactic);
  for (const auto& [name, format] : options.io_formats) add("io-format", name + "=" + format);
  for (const std::string& name : options.padded_outputs) add("pad-output", name);
  for (const auto& [output, input] : options.in_place_outputs)
    add("in-place", output + "=" + input);
  for (const Profile& profile : options.profiles) {
    std::vector<std::string> ranges;
    for (const auto& entry : profile) ranges.push_back(range_text(entry));
    if (options.profiles.size() > 1) add("profile", fmt::format("{}", fmt::join(ranges, ",")));
    for (size_t i = 0; options.profiles.size() == 1 && i < ranges.size(); ++i)
      add("shape", ranges[i]);
  }
  if (options.optimization_level != plain.optimization_level)
    add("optimization-level", options.optimization_level);
  if (options.workspace_limit != plain.workspace_limit)
    add("workspace-limit", options.workspace_limit);
  if (options.tune_streams != plain.tune_streams) add("tune-streams", options.tune_streams);
  for (const std::string& library : options.disabled_libraries) add("disable-library", library);
  if (!options.overlap_layers) flags.emplace_back("--no-overlap");
  return flags;
}

}  // namespace burnish
