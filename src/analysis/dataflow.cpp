#include "analysis/dataflow.h"

#include <algorithm>

#include "onnx/order.h"
#include "onnx/type_code.h"

namespace burnish::analysis {
namespace {

onnx::ValueInfo value_info(const std::string& name, const Tensor& value) {
  std::vector<onnx::Axis> axes;
  for (const std::int64_t size : value.shape()) axes.push_back({size, ""});
  return {name, onnx::code_of(value.dtype()), axes};
}

}  // namespace

Dataflow::Dataflow(const onnx::Model& model) : model_(model) {
  onnx::Orders orders;
  nodes_ = orders.of(model).nodes;
  for (const onnx::TensorData& tensor : model.initializers) weights_[tensor.name] = &tensor;
  for (const onnx::ValueInfo& input : model.inputs) {
    if (!weights_.contains(input.name)) varying_.insert(input.name);
  }
  for (const onnx::Node* node : nodes_) {
    std::vector<std::string>& reads = reads_.emplace_back(node->inputs);
    std::erase(reads, "");
    for (const onnx::Graph* body : onnx::subgraphs_of(*node)) {
      for (const std::string_view name : orders.of(*body).captured) reads.emplace_back(name);
    }
    const bool varies =
        node->op_type != "Shape" && node->op_type != "Size" &&
        std::ranges::any_of(reads, [&](const auto& name) { return varying_.contains(name); });
    for (const std::string& output : node->outputs) {
      producers_[output] = reads_.size() - 1;
      if (varies) varying_.insert(output);
    }
  }
}

std::optional<size_t> Dataflow::producer(const std::string& tensor) const {
  const auto found = producers_.find(tensor);
  return found == producers_.end() ? std::nullopt : std::optional(found->second);
}

Dataflow::Nodes Dataflow::ancestors(const std::string& tensor,
                                    const std::set<std::string>& walls) const {
  Nodes found;
  for (std::vector<std::string> open{tensor}; !open.empty();) {
    const std::optional<size_t> node =
        varying_.contains(open.back()) ? producer(open.back()) : std::nullopt;
    open.pop_back();
    if (!node || !found.insert(*node).second) continue;
    std::ranges::copy_if(reads_[*node], std::back_inserter(open),
                         [&](const auto& name) { return !walls.contains(name); });
  }
  return found;
}

Dataflow::Nodes Dataflow::descendants(const Nodes& nodes, const Nodes& among) const {
  Nodes found;
  const auto is_downstream = [&](const std::string& name) {
    const std::optional<size_t> maker = producer(name);
    return maker && (nodes.contains(*maker) || found.contains(*maker));
  };
  for (const size_t node : among) {
    if (!nodes.contains(node) && std::ranges::any_of(reads_[node], is_downstream))
      found.insert(node);
  }
  return found;
}

std::optional<onnx::Model> Dataflow::extract(const Nodes& nodes, const Tensors& values) const {
  onnx::Model part{{}, "the subgraph", model_.opset, model_.opsets, model_.functions, model_.files};
  std::set<std::string> read;
  for (const size_t node : nodes) {
    for (const std::string& name : reads_[node]) {
      const std::optional<size_t> maker = producer(name);
      if (!read.insert(name).second || (maker && nodes.contains(*maker))) continue;
      const auto value = values.find(name);
      if (weights_.contains(name)) {
        part.initializers.push_back(*weights_.at(name));
      } else if (maker && nodes_[*maker]->op_type == "Constant") {
        part.nodes.push_back(*nodes_[*maker]);
      } else if (value == values.end()) {
        return std::nullopt;
      } else if (varying_.contains(name)) {
        part.inputs.push_back(value_info(name, value->second));
      } else {
        part.initializers.push_back(
            {name, onnx::code_of(value->second.dtype()), ir::resident_weight(value->second)});
      }
    }
    part.nodes.push_back(*nodes_[node]);
  }
  for (const size_t node : nodes) {
    for (const std::string& name : nodes_[node]->outputs) {
      if (!read.contains(name) && values.contains(name))
        part.outputs.push_back(value_info(name, values.at(name)));
    }
  }
  return part.outputs.empty() ? std::nullopt : std::optional(std::move(part));
}

}  // namespace burnish::analysis
