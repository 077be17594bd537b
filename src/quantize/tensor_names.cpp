#include "quantize/tensor_names.h"

#include <map>

#include "core/fail.h"
#include "onnx/generated_names.h"

namespace burnish::quantize {

std::vector<std::string> tensor_names(const ir::Graph& graph, const onnx::Model& model) {
  std::map<std::string, std::string> outputs;
  std::map<std::string, int> seen;
  for (const onnx::Node& node : model.nodes) {
    if (node.outputs.empty() || node.outputs[0].starts_with(onnx::kGeneratedPrefix)) continue;
    const std::string& name = node.name.empty() ? node.outputs[0] : node.name;
    // Nothing tells which of several results a value is, so none gets the plain name.
    if (!outputs.emplace(name, node.outputs[0]).second || node.outputs.size() > 1) seen[name] = 1;
  }
  std::vector<std::string> names(graph.nodes.size());
  for (size_t id = names.size(); id-- > 0;) {
    const ir::Node& node = graph.nodes[id];
    if (!is_float(node.type.dtype) || node.is<ir::Constant, ir::Input>()) continue;
    const std::string source = node.sources.empty() ? "" : graph.source_names[node.sources.back()];
    const auto output = outputs.find(source);
    names[id] = output == outputs.end() ? source : output->second;
    if (const int distance = seen[source]++; distance > 0 || source.empty())
      names[id] += fmt::format("~{}", distance);
  }
  for (const ir::Port& input : graph.inputs) names[input.node] = input.name;
  return names;
}

}  // namespace burnish::quantize
